"""Every sample with a size that varies, as one program and padded."""

import contextlib
import dataclasses
import random

import pytest
import tensorflow as tf

from tests.rules.test_sweep import SAMPLES, SETTINGS, random_spec, with_garbage
from tests.varying import compare_sizes, padded_as_for_a_tpu

# Without sizes, TensorFlow's own shape functions are wrong for these, and its trace with them.
MISINFERRED = {"ExtractVolumePatches", "MatrixDiagV2", "MatrixDiagV3"}
NAMES = [
    name
    for name, sample in SAMPLES.items()
    if name not in MISINFERRED and sample.inputs and not any(x.variable for x in sample.inputs)
]


def runs_unsharded(fn, inputs, signature):
    try:
        tf.function(fn, signature, autograph=False)(*(x.plain(i) for i, x in enumerate(inputs)))
    except (tf.errors.OpError, ValueError, TypeError):
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_sample_gives_the_unsharded_result_for_each_size_that_it_takes(name):
    sample, rng = SAMPLES[name], random.Random(name)
    axes, config = rng.choice(SETTINGS)
    inputs = [
        dataclasses.replace(each, spec=each.spec or random_spec(len(each.shape), axes, rng))
        for each in sample.inputs
    ]
    own = rng.choice([size for each in inputs for size in each.shape] or [1])

    def soiled(size):
        shapes = [tuple(size if n == own else n for n in each.shape) for each in inputs]
        resized = [dataclasses.replace(each, shape=shape) for each, shape in zip(inputs, shapes)]
        return with_garbage(sample.fn, resized, random.Random(name))

    fn, *given = soiled(own)
    signature = [tf.TensorSpec([None if n == own else n for n in x.shape], x.dtype) for x in given]
    sizes = [own, *(n for n in (own + 1, own + 6) if runs_unsharded(fn, soiled(n)[1:], signature))]
    for mode in (contextlib.nullcontext(), padded_as_for_a_tpu()):
        with mode:
            compare_sizes(
                fn, lambda n: soiled(n)[1:], sizes, axes, config, sample.tol, must_generalise=False
            )
