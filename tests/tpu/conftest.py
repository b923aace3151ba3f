import os

# Neither TensorFlow nor its TPU library may ask a cloud's metadata server.
os.environ.update(TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true")

import pytest

import tf_dtensor_rewrite as dr
from tests.tpu.simulator import Simulator, tpu_strategy
from tf_dtensor_rewrite.targets.tpu import replicate


@pytest.fixture(scope="session")
def strategy():
    """Its replicas are not in the order of the cores' names, as on a real board."""
    return tpu_strategy([0, 1, 2, 3, 6, 7, 4, 5])


@pytest.fixture
def mesh(strategy):
    return dr.Mesh({"x": 2, "y": 4}, strategy=strategy)


@pytest.fixture(scope="session")
def simulator():
    simulator = Simulator()
    yield simulator
    simulator.close()


@pytest.fixture
def tpu(simulator, monkeypatch):
    """Runs every `strategy.run` that the test lowers through the bridge, and then on jaxlib."""
    trace = replicate.strategy_run

    def simulated(replica, mesh, name):
        return simulator.simulated(trace(replica, mesh, name), mesh.size)

    monkeypatch.setattr(replicate, "strategy_run", simulated)
    simulator.modules.clear()
    return simulator
