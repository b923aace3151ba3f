"""Draws a mesh, inputs and a function from a seed, and checks it on both back ends."""

import contextlib
import dataclasses
import random
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.random_programs.steps import INFLATING, STEPS
from tf_dtensor_rewrite.grappler_like.microbatch.sweeps import NoBatchError
from tf_dtensor_rewrite.grappler_like.plan import sequence_parallel
from tf_dtensor_rewrite.runtime.check import check
from tf_dtensor_rewrite.targets.traits import _TRAITS

DEVICES = 12
MAX_ITEMS, MAX_RANK, MAX_DEPTH = 800, 4, 2


@mock.patch.object(sequence_parallel, "_FEWEST_TOKENS", 1)
def check_seed(seed, backends=("local", "raw_ops")):
    rng = random.Random(seed)
    mesh, sizes = draw_mesh(rng), rng.sample([1, 2, 3, 4, 5, 6, 7, 8, 12], 3)
    dtype = rng.choice(["float32", "float32", "float64"])
    top = Writer(rng, mesh, sizes, dtype)
    inputs = [top.placed(dr.shard, top.shape()) for _ in range(rng.randint(1, 3))]
    shapes = [tuple(rng.choice(inputs).shape) for _ in range(rng.randint(0, 2))]
    variables = [top.placed(rng.choice([dr.Variable] * 3 + [plain]), shape) for shape in shapes]
    has_gradient, length, body_seed = rng.random() < 0.5, rng.randint(2, 7), rng.random()
    is_in_time = seed % 3 == 2

    @tf.function(autograph=False)
    def program(*args):
        w = Writer(random.Random(body_seed), mesh, sizes, dtype, variables=variables)
        with tf.GradientTape() as tape:
            tape.watch(args if has_gradient else [])
            w.values = [x * tf.stop_gradient(x / x) for x in args]  # Puts NaN in the padding.
            w.exact = {x.ref() for x in w.values}
            w.write(length, STEPS + INFLATING * 12 if is_in_time else STEPS)
            results = [x for x in w.values if not x.consumers()] or w.values[-1:]
            loss = tf.add_n([tf.reduce_sum(tf.sin(result)) for result in results])
        if has_gradient:
            gradients = tape.gradient(loss, [*args, *variables])
            results += [tf.convert_to_tensor(each) for each in gradients if each is not None]
        return [w.relaid(x) if w.rng.random() < 0.3 else x for x in results + w.extras]

    for backend in backends:
        config = dr.Config(collectives=backend, fuse=seed % 4 == 0)  # Compiling takes time.
        if seed % 3 == 1:
            config = dataclasses.replace(config, sequence_parallel=list(mesh.axes)[-1])
        if seed % 6 == 3:
            config = in_microbatches(config, program, mesh, inputs, 2 + seed % 12 // 6)
        with chunks_of(rng.choice([8, 32, 128])) if is_in_time else contextlib.nullcontext():
            if is_in_time and rng.random() < 0.7:
                config = with_tight_limit(config, program, mesh, inputs, rng.uniform(0.3, 1))
            check(dr.function(program, mesh=mesh, config=config), *inputs)


def chunks_of(size):
    small = {kind: dataclasses.replace(own, chunk_bytes=size) for kind, own in _TRAITS.items()}
    return mock.patch.dict(_TRAITS, small)


def in_microbatches(config, program, mesh, inputs, count):
    """Leaves the config as it is if the program has no batch to split."""
    split = dataclasses.replace(config, microbatches=count)
    try:
        dr.function(program, mesh=mesh, config=split).lower(*inputs)
    except NoBatchError:
        return config
    return split


def with_tight_limit(config, program, mesh, inputs, share):
    """The limit is a share of what the program takes without one, or else the least it can take."""

    def peak(limit):
        limited = dataclasses.replace(config, memory_limit=limit)
        return dr.function(program, mesh=mesh, config=limited).lower(*inputs).peak_bytes_per_device

    limit = max(1, share * peak(None))
    try:
        assert peak(limit) <= limit
    except dr.MemoryLimitError as refusal:
        limit = refusal.least_bytes
    return dataclasses.replace(config, memory_limit=limit)


def plain(value, layout):
    return tf.Variable(value)


def draw_mesh(rng):
    while True:
        sizes = [rng.choice([1, 2, 2, 3, 4]) for _ in range(rng.randint(1, 3))]
        if 1 < np.prod(sizes) <= DEVICES:
            return dr.Mesh(dict(zip("xyz", sizes)))


class Writer:
    """Writes random steps into the function that is being traced.

    Attributes:
        values: The float tensors that a step may use.
        exact: Those that no rounding has touched. Only they may meet a step that jumps, such as
            an argmax or the gradient of a maximum, or rounding could change the outcome.
        extras: Other tensors to return: integers, empty ones, those of unknown shape.
    """

    def __init__(self, rng, mesh, sizes, dtype, variables=(), depth=0):
        self.rng, self.mesh, self.sizes, self.dtype = rng, mesh, sizes, dtype
        self.variables, self.depth = variables, depth
        self.values, self.exact, self.extras = [], set(), []

    def write(self, count, steps=STEPS):
        """Writes some steps, and returns the last value."""
        while count:
            step, x = self.rng.choice(steps), self.pick()
            is_exact = x.ref() in self.exact
            if x.shape.rank not in step.ranks or (step.jumps and not is_exact):
                continue
            if step.nests and self.depth == MAX_DEPTH:
                continue
            count -= 1
            y = step.write(self, x)
            if y is None:
                continue
            if y.dtype != x.dtype or not y.shape.num_elements():
                self.extras.append(y)
            elif y.shape.num_elements() <= MAX_ITEMS and y.shape.rank <= MAX_RANK:
                self.values.append(y)
                self.exact |= {y.ref()} if is_exact and step.moves else set()
        return self.values[-1]

    def body(self, *, captures=True):
        """A random function that keeps the shape of its first argument, the same in each trace."""
        seed = self.rng.random()

        def function(x, *others):
            variables = self.variables if captures else ()
            rng = random.Random(seed)
            w = Writer(rng, self.mesh, self.sizes, self.dtype, variables, self.depth + 1)
            w.values, w.exact = [*(self.values if captures else ()), *others, x], set(self.exact)
            y = w.write(rng.randint(1, 3))
            return tf.tanh(y if y.shape == x.shape else x + tf.reduce_mean(y))

        return function

    def pick(self):
        return self.values[-1] if self.rng.random() < 0.6 else self.rng.choice(self.values)

    def dim(self, x):
        return self.rng.randrange(x.shape.rank)

    def shape(self):
        return tuple(self.rng.choices(self.sizes, k=self.rng.choice([1, 2, 2, 3, 3, 4])))

    def layout(self, rank):
        specs = [[] for _ in range(rank)]
        for axis in self.rng.sample(list(self.mesh.axes), len(self.mesh.axes)):
            if rank and self.rng.random() < 0.75:
                self.rng.choice(specs).append(axis)
        return dr.Layout(specs, self.mesh)

    def relaid(self, x):
        return x if x.shape.rank is None else dr.relayout(x, self.layout(x.shape.rank))

    def placed(self, make, shape):
        while np.prod(shape) > MAX_ITEMS:
            shape = shape[1:]
        return make(self._numbers().normal(size=shape).astype(self.dtype), self.layout(len(shape)))

    def operand(self, shape):
        """A value of this shape that is at hand, or else a new one."""
        fitting = [x for x in self.values if x.shape == tuple(shape)]
        if fitting and self.rng.random() < 0.7:
            return self.rng.choice(fitting)
        return self.relaid(tf.constant(self._numbers().normal(size=shape), self.dtype))

    def indices(self, shape, high, low=0):
        """Integers that are known only at run time."""
        return self.relaid(tf.constant(self._numbers().integers(low, high, shape), tf.int32))

    def _numbers(self):
        return np.random.default_rng(self.rng.getrandbits(32))
