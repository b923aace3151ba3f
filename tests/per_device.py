"""Functions that use `per_device`, each beside the same function in plain TensorFlow."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import T, assert_holds, grad, layout
from tf_dtensor_rewrite import collectives as c


@dataclasses.dataclass(frozen=True)
class Case:
    """`plain` gets the mesh and whole tensors. In `layouts`, ">" parts those in from those out."""

    body: Callable
    layouts: str
    plain: Callable
    shapes: tuple = ((16, 8),)

    def on(self, mesh):
        ins, outs = ([layout(s, mesh) for s in side.split(",")] for side in self.layouts.split(">"))
        return dr.per_device(self.body, ins, outs if outs[1:] else outs[0])

    def plain_on(self, mesh):
        return lambda *args: self.plain(mesh, *args)

    @property
    def inputs(self):
        specs = self.layouts.split(">")[0].split(",")
        return [T(shape, spec) for shape, spec in zip(self.shapes, specs, strict=True)]

    def check(self, mesh, config=None):
        """Compares the values and the gradients."""
        got, want = with_gradients(self.on(mesh)), with_gradients(self.plain_on(mesh))
        return agree(got, want, *self.inputs, mesh=mesh, config=config)


def with_gradients(fn):
    return lambda *args: (fn(*args), grad(fn)(*args))


def agree(fn, plain, *inputs, mesh, config=None):
    """Checks a partitioned function against another in eager TensorFlow. Returns the Program."""
    placed = [each.sharded(mesh, seed) for seed, each in enumerate(inputs)]
    whole = [each.plain(seed) for seed, each in enumerate(inputs)]
    sharded = dr.function(tf.function(fn, autograph=False), mesh=mesh, config=config)
    flatten = tf.nest.flatten
    for got, want in zip(flatten(sharded(*placed)), flatten(plain(*whole)), strict=True):
        assert_holds(got, want)
    for each, got, want in zip(inputs, placed, whole):
        if each.variable:
            assert_holds(got, want)
    return sharded.lower(*placed)


def rows(mesh, x, axes="x"):
    return tf.stack(tf.split(x, mesh.count(axes)))


def by_block(fn):
    """Runs `fn(place, block, ...)` on the blocks of rows along x."""

    def plain(mesh, x, *others):
        return tf.concat([fn(i, b, *others) for i, b in enumerate(tf.unstack(rows(mesh, x)))], 0)

    return plain


def ring(axis):
    count = c.axis_size(axis)
    return [(i, (i + 1) % count) for i in range(count)]


def megatron(x, up, down):
    return x + c.all_reduce(tf.tanh(x @ up) @ down, "y")


def ring_sum(x):
    def step(i, part, total):
        part = c.permute(part, "y", ring("y"))
        return i + 1, part, total + tf.sin(part)

    trips = c.axis_size("y")
    start = (0, x, tf.zeros_like(x))
    return tf.while_loop(lambda i, *_: i < trips, step, start, maximum_iterations=trips)[2]


def own_trips(place, x, w):
    step = lambda i, h: (i + 1, tf.tanh(h @ w))  # noqa: E731
    return tf.while_loop(lambda i, _: i <= place, step, (0, x), maximum_iterations=8)[1]


def own_branch(place, x, w):
    return tf.cond(tf.equal(place, 1), lambda: tf.sin(x @ w), lambda: tf.exp(x) @ w)


def shared_branch(x):
    is_large = c.all_reduce(tf.reduce_max(x) > 1, ("x", "y"), "any")
    return tf.cond(is_large, lambda: tf.sin(c.all_reduce(x, "x")) * x, lambda: tf.exp(x))


def tile(mesh, x, axes="x"):
    return tf.tile(x, [mesh.count(axes), 1])


def with_place(fn):
    return lambda *args: fn(c.axis_index("x"), *args)


TWO = ((16, 8), (8, 8))
CASES = {
    "sum": Case(
        lambda x: c.all_reduce(x * x, "x"), "xy>-y", lambda m, x: tf.reduce_sum(rows(m, x * x), 0)
    ),
    "mean over two axes": Case(
        lambda x: x * c.all_reduce(tf.reduce_mean(x), ("x", "y"), "mean"),
        "xy>xy",
        lambda m, x: x * tf.reduce_mean(x),
    ),
    "sum of copies": Case(
        lambda x: c.all_reduce(x, ("y", "x")),
        "x->--",
        lambda m, x: tf.reduce_sum(rows(m, x), 0) * m.axes["y"],
    ),
    "max": Case(
        lambda x: c.all_reduce(x, "y", "max"),
        "y->--",
        lambda m, x: tf.reduce_max(rows(m, x, "y"), 0),
    ),
    "gather": Case(
        lambda x: tf.sin(c.all_gather(x, ("y", "x"))), "(yx)->--", lambda m, x: tf.sin(x)
    ),
    "gather and use": Case(
        lambda x, w: x @ c.all_gather(w, "x", dim=-1), "x-,-x>x-", lambda m, x, w: x @ w, TWO
    ),
    "reduce_scatter": Case(
        lambda x, w: c.reduce_scatter(x @ w, "y", 1), "xy,y->xy", lambda m, x, w: x @ w, TWO
    ),
    "all_to_all": Case(
        lambda x: tf.cumsum(c.all_to_all(x, "y", 1, 0)), "y->-y", lambda m, x: tf.cumsum(x)
    ),
    "all_to_all along one dimension": Case(
        lambda x: c.all_to_all(x, "y", 0, 0),
        "yx>yx",
        lambda m, x: tf.reshape(
            tf.transpose(tf.reshape(x, [m.axes["y"], m.axes["y"], -1, 8]), [1, 0, 2, 3]), x.shape
        ),
    ),
    "ring": Case(
        lambda x: c.permute(x, "y", ring("y")),
        "yx>yx",
        lambda m, x: tf.roll(x, 16 // m.axes["y"], 0),
    ),
    "partial permutation of scalars": Case(
        lambda x: c.permute(tf.reduce_sum(x), ("y", "x"), [(0, 2)])[None],
        "(yx)->(yx)",
        lambda m, x: tf.one_hot(2, m.size) * tf.reduce_sum(x[: 16 // m.size]),
    ),
    "axis_index": Case(
        lambda x: x * tf.cast(c.axis_index(("y", "x")), tf.float32),
        "-->(yx)-",
        lambda m, x: tf.concat([x * float(i) for i in range(m.size)], 0),
    ),
    "copies side by side": Case(tf.sin, "-->x-", lambda m, x: tile(m, tf.sin(x))),
    "megatron": Case(
        megatron,
        "x-,-y,y->x-",
        lambda m, x, up, down: x + tf.tanh(x @ up) @ down,
        ((16, 8), (8, 12), (12, 8)),
    ),
    "loop with a collective": Case(
        ring_sum, "yx>yx", lambda m, x: tile(m, tf.reduce_sum(rows(m, tf.sin(x), "y"), 0), "y")
    ),
    "branch with a collective": Case(
        shared_branch, "xy>xy", lambda m, x: tile(m, tf.sin(tf.reduce_sum(rows(m, x), 0))) * x
    ),
    "loop of each device's own": Case(with_place(own_trips), "x-,-->x-", by_block(own_trips), TWO),
    "branch of each device's own": Case(
        with_place(own_branch), "x-,-->x-", by_block(own_branch), TWO
    ),
}
