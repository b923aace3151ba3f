"""Compares a partitioned function with the same function in plain TensorFlow."""

import dataclasses
import zlib
from typing import Any

import numpy as np
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune

X4, XY = {"x": 4}, {"x": 2, "y": 2}


def layout(text, mesh):
    """Reads "x-" as ["x", None], and "(xy)-" as [("x", "y"), None]."""
    specs, group = [], None
    for letter in text:
        if letter == "(":
            specs.append(group := [])
        elif letter == ")":
            group = None
        elif group is not None:
            group.append(letter)
        else:
            specs.append(None if letter == "-" else letter)
    return dr.Layout(specs, mesh)


@dataclasses.dataclass(frozen=True)
class T:
    """An input: random normal numbers, integers below `high`, or `value` broadcast to the shape."""

    shape: tuple
    spec: str = ""
    dtype: str = "float32"
    high: int = 8
    value: Any = None
    variable: bool = False

    def array(self, seed=0):
        rng = np.random.default_rng([seed, zlib.crc32(repr(self.shape).encode())])
        dtype = tf.as_dtype(self.dtype)
        if self.value is not None:
            data = np.broadcast_to(self.value, self.shape)
        elif dtype.is_integer or dtype.is_bool or dtype == tf.string:
            data = rng.integers(0, 2 if dtype.is_bool else self.high, self.shape)
        else:
            data = rng.normal(size=self.shape)
            data = data + 1j * rng.normal(size=self.shape) if dtype.is_complex else data
        return np.array(data).astype(bytes if dtype == tf.string else dtype.as_numpy_dtype)

    def plain(self, seed=0):
        return (tf.Variable if self.variable else tf.constant)(self.array(seed))

    def sharded(self, mesh, seed=0):
        make = dr.Variable if self.variable else dr.shard
        return make(self.array(seed), layout(self.spec or "-" * len(self.shape), mesh))


def assert_holds(sharded, want, tol=1e-4):
    """Every device holds its block of `want`. With a tolerance of 0, bit for bit."""
    want = np.asarray(want.numpy() if hasattr(want, "numpy") else want)
    assert tuple(sharded.shape) == want.shape
    for shard, box in zip(sharded.shards, sharded.layout.blocks(want.shape), strict=True):
        got, part = np.asarray(shard.numpy()), np.asarray(want[box])
        assert (got.shape, got.dtype) == (part.shape, part.dtype)
        if part.dtype.kind in "iubOS":
            np.testing.assert_array_equal(got, part)
        elif tol == 0:
            assert got.tobytes() == part.tobytes()
        else:
            np.testing.assert_allclose(got.astype(complex), part.astype(complex), tol, tol)


def compare(fn, *inputs, mesh=X4, config=None, out=None, tol=1e-4):
    """Checks results and variables against plain TensorFlow, and returns the Program.

    `out` asks for the results' layouts, as in "x-,--".
    """
    mesh = mesh if isinstance(mesh, dr.Mesh) else dr.Mesh(mesh)

    def flat(*args):
        outputs = tf.nest.flatten(fn(*args))
        if out is None:
            return outputs
        return [dr.relayout(x, layout(s, mesh)) for x, s in zip(outputs, out.split(","))]

    plain = [each.plain(seed) for seed, each in enumerate(inputs)]
    placed = [each.sharded(mesh, seed) for seed, each in enumerate(inputs)]
    sharded = dr.function(tf.function(flat, autograph=False), mesh=mesh, config=config)
    wanted = tf.function(flat, autograph=False).get_concrete_function(*plain)(*plain)
    for got, want in zip(sharded(*placed), wanted, strict=True):
        assert_holds(got, want, tol)
    for each, got, want in zip(inputs, placed, plain):
        if each.variable:
            assert_holds(got, want, tol)
    return sharded.lower(*placed)


def grad(fn):
    """The gradient of sum(fn(*args) ** 2) for every float argument that it depends on."""

    def gradient(*args):
        sources = [arg for arg in args if arg.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs = [x for x in tf.nest.flatten(fn(*args)) if x.dtype.is_floating]
            loss = tf.add_n([tf.reduce_sum(tf.square(x)) for x in outputs])
        return [tf.convert_to_tensor(g) for g in tape.gradient(loss, sources) if g is not None]

    return gradient


def kinds(program):
    return [collective.kind for collective in program.collectives]


def nodes_after(name, fn, *inputs, **options):
    """As `compare`, but returns the nodes that a pass leaves of the function that runs."""
    seen = []

    def after_pass(current, graph):
        seen.extend(prune(graph.copy()).walk() if current == name else ())

    compare(fn, *inputs, config=dr.Config(after_pass=after_pass), **options)
    return seen
