import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import pytest
from hypothesis import HealthCheck, settings

import tf_dtensor_rewrite as dr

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


@pytest.fixture(params=["local", "raw_ops"])
def config(request):
    """Runs a test on each back end."""
    return dr.Config(collectives=request.param)
