"""Compares a function with plain TensorFlow over many sizes, and watches the programs it gets."""

import contextlib
import dataclasses

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, assert_holds
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.report import Program
from tf_dtensor_rewrite.runtime import general, programs


@dataclasses.dataclass
class Made:
    """The per-device graphs that were partitioned."""

    special: list = dataclasses.field(default_factory=list)
    general: list = dataclasses.field(default_factory=list)

    @property
    def counts(self):
        return len(self.special), len(self.general)

    @property
    def kinds(self):
        """The collectives of the last general program."""
        return [each.kind for each in Program(self.general[-1], None, []).collectives]


@contextlib.contextmanager
def watching(must_generalise=True):
    """Collects the programs. A general one that cannot be made raises, unless that is allowed."""
    made, partition = Made(), pipeline.partition

    def watched(graph, mesh, config):
        is_general = any(param.symbol for param in graph.params)
        program = partition(graph, mesh, config)
        (made.general if is_general else made.special).append(program)
        return program

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "partition", watched)
        if must_generalise:
            patch.setattr(programs, "_generalised", lambda maker, *args: maker.generalise(*args))
        yield made


@contextlib.contextmanager
def padded_as_for_a_tpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(general, "_needs_static_shapes", lambda meshes: True)
        yield


def compare_sizes(fn, make_inputs, sizes, mesh=X4, config=None, tol=1e-4, must_generalise=True):
    """Calls one trace of `fn` on `make_inputs(size)` for each size, and returns what was made."""
    mesh = mesh if isinstance(mesh, dr.Mesh) else dr.Mesh(mesh)
    calls = [make_inputs(size) for size in sizes]
    signature = [
        tf.TensorSpec([n[0] if len(set(n)) == 1 else None for n in zip(*shapes)], each.dtype)
        for each, shapes in zip(calls[0], zip(*([each.shape for each in call] for call in calls)))
    ]
    plain = tf.function(lambda *args: tf.nest.flatten(fn(*args)), signature, autograph=False)
    sharded = dr.function(plain, mesh=mesh, config=config)
    with watching(must_generalise) as made:
        for inputs in calls:
            wanted = plain(*(each.plain(seed) for seed, each in enumerate(inputs)))
            placed = [each.sharded(mesh, seed) for seed, each in enumerate(inputs)]
            for got, want in zip(sharded(*placed), wanted, strict=True):
                assert_holds(got, want, tol)
    return made


def general_ops_after(name, fn, make_inputs, sizes, **options):
    """As `compare_sizes`, but returns the ops that a pass leaves of the general program."""
    seen = []

    def after_pass(current, graph):
        if current == name and any(value.shape and None in value.shape for value in _values(graph)):
            seen[:] = [node.op for node in prune(graph.copy()).walk()]

    compare_sizes(fn, make_inputs, sizes, config=dr.Config(after_pass=after_pass), **options)
    assert seen
    return seen


def _values(graph):
    return [value for node in graph.walk() for value in node.inputs]
