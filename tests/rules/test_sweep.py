"""Every sample, under layouts, meshes and back ends that follow from its name."""

import dataclasses
import importlib
import pkgutil
import random

import pytest

import tf_dtensor_rewrite as dr
from tests.oracle import X4, XY, compare
from tests.rules import samples

for module in pkgutil.iter_modules(samples.__path__):
    importlib.import_module(f"{samples.__name__}.{module.name}")

SETTINGS = [(X4, "local"), (XY, "raw_ops"), ({"x": 3, "y": 2}, "local")]


def random_spec(rank, axes, rng):
    dims = [""] * rank
    for axis in rng.sample(list(axes), len(axes)):
        if rank and rng.random() < 0.85:
            dims[rng.randrange(rank)] += axis
    return "".join(f"({dim})" if dim else "-" for dim in dims)


@pytest.mark.parametrize("name", samples.SAMPLES)
def test_a_sample_gives_the_unsharded_result_without_falling_back(name):
    sample, rng = samples.SAMPLES[name], random.Random(name)
    for axes, backend in SETTINGS:
        inputs = [
            dataclasses.replace(each, spec=each.spec or random_spec(len(each.shape), axes, rng))
            for each in sample.inputs
        ]
        config = dr.Config(collectives=backend)
        program = compare(sample.fn, *inputs, mesh=axes, config=config, tol=sample.tol)
        assert not set(sample.ops) & set(program.fallbacks), [each.spec for each in inputs]
