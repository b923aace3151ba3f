import dataclasses
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import pytest
import tensorflow as tf
from hypothesis import HealthCheck, settings

import tf_dtensor_rewrite as dr
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.targets import traits

dr.configure_cpu_devices(16)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def verify_after_every_pass():
    def verified(run_pass):
        return lambda graph, job: pipeline.verify_collectives(
            pipeline.verify_layouts(run_pass(graph, job))
        )

    with pytest.MonkeyPatch.context() as patch:
        for name, run_pass in pipeline.PASSES.items():
            patch.setitem(pipeline.PASSES, name, verified(run_pass))
        yield


@pytest.fixture(params=["local", "raw_ops"])
def config(request):
    """Runs a test on each back end."""
    return dr.Config(collectives=request.param)


@pytest.fixture(autouse=True)
def no_seed_left_behind():
    """A global seed changes how random ops are partitioned, and Keras's tests set one."""
    yield
    if tf.compat.v1.get_seed(None) != (None, None):
        tf.random.set_seed(None)


@pytest.fixture
def small_chunks(monkeypatch):
    """Lets tensors of a few kilobytes be split in time."""
    for kind, own in traits._TRAITS.items():
        monkeypatch.setitem(traits._TRAITS, kind, dataclasses.replace(own, chunk_bytes=2048))
