"""Every sample, under layouts, meshes and back ends that follow from its name."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, XY, T, compare
from tests.rules import samples
from tf_dtensor_rewrite.graph.lookup_ops import SIGNATURES
from tf_dtensor_rewrite.graph.ops import MAP_ROWS, RANDOM_BLOCK
from tf_dtensor_rewrite.rules import RULES, Rule, Site

SAMPLES = samples.load()

# Compiling is most of a small program's cost, and has its own tests.
SETTINGS = [
    (X4, dr.Config(collectives="local", fuse=False)),
    (XY, dr.Config(collectives="raw_ops", fuse=False)),
    ({"x": 3, "y": 2}, dr.Config(collectives="local", fuse=False)),
]
MOST_DRAWS = 12

# A copy is dropped before any rule is asked, and the others have nothing to divide.
NEVER_SHARDED = {"Identity"} | {
    op for op, rule in RULES.items() if isinstance(rule, Rule) and rule.mapping == "*->*"
}

# No user writes the first, and the others have no CPU kernel. They have test files of their own.
TESTED_APART = {MAP_ROWS, RANDOM_BLOCK, "CudnnRNNV3", "CudnnRNNBackpropV3", *SIGNATURES}


@pytest.fixture
def sharded_ops(monkeypatch):
    """Collects the op types that are expanded with a factor sharded, directly or in parts."""
    seen, make_site = set(), Site.__init__

    def watch(site, *args, **kwargs):
        make_site(site, *args, **kwargs)
        if site.axes:
            seen.update([site.node.op, site.node.origin.op])

    monkeypatch.setattr(Site, "__init__", watch)
    return seen


def random_spec(rank, axes, rng):
    dims = [""] * rank
    for axis in rng.sample(list(axes), len(axes)):
        if rank and rng.random() < 0.85:
            dims[rng.randrange(rank)] += axis
    return "".join(f"({dim})" if dim else "-" for dim in dims)


def with_garbage(fn, inputs, rng):
    """The function and its inputs, such that it finds garbage in their padding and not zeros."""
    tensors = [index for index, each in enumerate(inputs) if each.shape and not each.variable]
    real = [T(inputs[index].shape, inputs[index].spec, "bool", value=True) for index in tensors]
    number, integer = rng.choice([(np.nan, -99), (np.inf, 99), (-1e4, 120)])

    def garbage(dtype):
        value = b"\xff?" if dtype == tf.string else integer if dtype.is_integer else number
        return tf.constant(np.array(value).astype(dtype.as_numpy_dtype), dtype)

    def soiled(*args):
        args, masks = list(args[: len(inputs)]), args[len(inputs) :]
        for index, mask in zip(tensors, masks):
            args[index] = tf.where(mask, args[index], garbage(args[index].dtype))
        return fn(*args)

    return soiled, *inputs, *real


def test_every_rule_has_a_sample():
    lacking = set(RULES) - TESTED_APART - {op for sample in SAMPLES.values() for op in sample.ops}
    assert not lacking, f"Add samples in tests/rules/samples for {sorted(lacking)}."


def test_at_least_400_op_types_can_be_sharded():
    assert len(set(RULES) - NEVER_SHARDED) >= 400


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_shards_its_ops_and_gives_the_unsharded_result(name, sharded_ops):
    sample, rng = SAMPLES[name], random.Random(name)
    assert not set(sample.ops) - samples.traced_ops(sample), "the sample lacks these ops"
    expected = set(sample.ops) & set(RULES) - NEVER_SHARDED
    for draw, (axes, config) in zip(range(MOST_DRAWS), itertools.cycle(SETTINGS)):
        if draw >= len(SETTINGS) and expected <= sharded_ops:
            break
        inputs = [
            dataclasses.replace(each, spec=each.spec or random_spec(len(each.shape), axes, rng))
            for each in sample.inputs
        ]
        program = compare(
            *with_garbage(sample.fn, inputs, rng), mesh=axes, config=config, tol=sample.tol
        )
        assert not set(sample.ops) & set(program.fallbacks), [each.spec for each in inputs]
    assert not expected - sharded_ops, "these ops were never sharded"
