import pytest

from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.targets.cpu import CpuTarget, fusion_policy, placement
from tf_dtensor_rewrite.targets.gpu import GpuTarget, compilable


@pytest.fixture
def cpus_as_gpus(monkeypatch):
    """CPU meshes go through the GPU target's clustering, so that its graphs can run."""
    monkeypatch.setattr(pipeline, "target_for", lambda g, c: GpuTarget(CpuTarget(g.meshes(), c)))
    monkeypatch.setattr(compilable, "is_gpu", bool)
    for module in (placement, fusion_policy):
        monkeypatch.setattr(module, "is_on_cpu", lambda node: False)
