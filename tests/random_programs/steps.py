"""The steps of a random program. Each takes a Writer and a tensor, and gives a tensor or None."""

import dataclasses
import math
from collections.abc import Callable

import tensorflow as tf

STEPS = []


@dataclasses.dataclass(frozen=True)
class Step:
    write: Callable
    ranks: range = range(1, 5)
    moves: bool = False  # It only moves numbers around, and rounds none.
    jumps: bool = False  # It, or its gradient, is not continuous.
    nests: bool = False


def step(weight=1, **traits):
    return lambda write: STEPS.extend([Step(write, **traits)] * weight)


ANY, MATRICES, IMAGES = range(5), range(2, 5), range(3, 5)


def some_dims(w, x):
    return w.rng.sample(range(x.shape.rank), w.rng.randint(1, x.shape.rank))


def resized(x, dim, size):
    return [size if d == dim else n for d, n in enumerate(x.shape)]


# Arithmetic.


@step(2)
def spoil_padding(w, x):
    """The identity, but for NaN in any padding, which must never show."""
    ones = w.relaid(tf.ones(x.shape, x.dtype))  # Its padding is zero.
    return x * tf.math.rsqrt(2 * ones - 1)


@step(2, ranks=ANY)
def unary(w, x):
    choices = [tf.tanh, tf.sigmoid, tf.negative, lambda x: x * 0.5, lambda x: x / 3]
    return w.rng.choice(choices)(x)


@step(4, ranks=ANY)
def binary(w, x):
    shape = [1 if w.rng.random() < 0.15 else n for n in x.shape[w.rng.random() < 0.2 :]]
    choices = [tf.add, tf.subtract, lambda a, b: a * tf.tanh(b), lambda a, b: a / (2 + tf.sin(b))]
    return w.rng.choice(choices)(*w.rng.sample([x, w.operand(shape)], 2))


@step(3)
def matmul(w, x):
    def product():
        return tf.tensordot(x, w.operand([x.shape[dim], size]), [[dim], [0]])

    dim, size = w.dim(x), w.rng.choice(w.sizes)
    return (product() + product() if w.rng.random() < 0.4 else product()) / x.shape[dim]


@step(2)
def einsum(w, x):
    sizes = dict(zip("abcd", x.shape)) | {"n": w.rng.choice(w.sizes)}
    left = "abcd"[: x.shape.rank]
    right = w.rng.sample(list(sizes), w.rng.randint(1, 2))
    out = [f for f in dict.fromkeys([*left, *right]) if w.rng.random() < 0.7]
    equation = f"{left},{''.join(right)}->{''.join(w.rng.sample(out, len(out)))}"
    return tf.tanh(tf.einsum(equation, x, w.operand([sizes[f] for f in right])) / 8)


@step(3)
def reduce(w, x):
    choices = [lambda *a: tf.reduce_sum(*a) / 8, tf.reduce_mean, tf.reduce_logsumexp]
    choices += [tf.math.reduce_variance, lambda x, *a: tf.reduce_prod(1 + tf.tanh(x) / 64, *a)]
    return w.rng.choice(choices)(x, some_dims(w, x), w.rng.random() < 0.4)


@step(2)
def along_a_dimension(w, x):
    def cumsum(x, dim):
        return tf.cumsum(x, dim, w.rng.random() < 0.5, w.rng.random() < 0.5) / 4

    return w.rng.choice([tf.nn.softmax, tf.nn.log_softmax, cumsum])(x, w.dim(x))


@step(ranks=MATRICES)
def cross_entropy(w, x):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(w.indices(x.shape[:-1], x.shape[-1]), x)


@step(ranks=ANY)
def random_numbers(w, x):
    seed = w.indices([2], 99)
    if w.rng.random() < 0.5:
        return tf.nn.experimental.stateless_dropout(x, 0.25, seed)
    return x + tf.random.stateless_normal(x.shape, seed, dtype=x.dtype)


@step(2, jumps=True, moves=True)
def select(w, x):
    dim, k = w.dim(x), w.rng.randint(1, x.shape[-1])
    return w.rng.choice(
        [
            lambda: tf.reduce_max(x, some_dims(w, x)),
            lambda: tf.nn.relu(x),
            lambda: tf.argmin(x, dim),
            lambda: tf.math.top_k(x, k).values,
            lambda: tf.math.top_k(x, k).indices,
            lambda: tf.reduce_any(x > 1, dim),
            lambda: tf.where(x > 0),
        ]
    )()


@step(jumps=True)
def masked_sum(w, x):
    return x + tf.reduce_sum(tf.tanh(tf.boolean_mask(x, x > 0))) / 64


# Movement.


@step(3, ranks=ANY, moves=True)
def relayout(w, x):
    return w.relaid(x)


@step(2, moves=True)
def transpose(w, x):
    return tf.transpose(x, w.rng.sample(range(x.shape.rank), x.shape.rank))


@step(3, moves=True)
def reshape(w, x):
    rest, shape = x.shape.num_elements(), []
    for _ in range(w.rng.randint(0, 3)):
        shape.append(w.rng.choice([n for n in range(1, rest + 1) if rest % n == 0]))
        rest //= shape[-1]
    return tf.reshape(x, [*shape, -1])


@step(4, moves=True)
def index(w, x):
    def entry(size):
        start, stop = (w.rng.choice([None, w.rng.randint(-size, size)]) for _ in range(2))
        strided = slice(start, stop, w.rng.choice([1, 1, 2, 3, -1, -2]))
        choices = [slice(None), strided, strided, w.rng.randrange(-size, size), w.indices([], size)]
        return w.rng.choice(choices)

    entries = [entry(size) for size in x.shape]
    if w.rng.random() < 0.3:
        entries.insert(w.dim(x), None)
    return x[tuple(entries)]


@step(4, moves=True)
def shift(w, x):
    dim = w.dim(x)
    size = x.shape[dim]
    pads = [[w.rng.randrange(n), w.rng.randrange(n)] if n < 6 else [1, 2] for n in x.shape]
    cut = w.rng.randint(0, size)
    return w.rng.choice(
        [
            lambda: tf.roll(x, w.rng.randint(-9, 9), dim),
            lambda: tf.reverse(x, some_dims(w, x)),
            lambda: tf.pad(x, pads, w.rng.choice(["CONSTANT", "REFLECT", "SYMMETRIC"])),
            lambda: tf.tile(x, [w.rng.randint(1, 2) for _ in x.shape]),
            lambda: w.rng.choice(tf.split(x, [cut, size - cut], dim)),
            lambda: w.rng.choice(tf.unstack(x, axis=dim)),
            lambda: tf.broadcast_to(x, [w.rng.choice(w.sizes), *x.shape]),
        ]
    )()


@step(2)
def join(w, x):
    dim = w.dim(x)
    if w.rng.random() < 0.3:
        return tf.stack([x, w.operand(x.shape)], dim)
    other = w.operand(resized(x, dim, w.rng.choice(w.sizes)))
    return tf.concat(w.rng.sample([x, other], 2), dim)


@step(2, moves=True)
def gather(w, x):
    dim, count = w.dim(x), w.rng.choice(w.sizes)
    if w.rng.random() < 0.3:
        depth = w.rng.randint(1, x.shape.rank)
        return tf.gather_nd(x, w.indices([count, depth], min(x.shape[:depth])))
    batch = w.rng.randint(0, dim)
    return tf.gather(x, w.indices([*x.shape[:batch], count], x.shape[dim]), None, dim, batch)


@step(2)
def scatter(w, x):
    rows, count = x.shape[0], w.rng.choice(w.sizes)
    return w.rng.choice(
        [
            lambda: tf.math.unsorted_segment_sum(x, w.indices([rows], count, low=-1), count),
            lambda: tf.scatter_nd(w.indices([rows, 1], count), x, resized(x, 0, count)),
            lambda: tf.tensor_scatter_nd_add(
                x, w.indices([count, 1], rows), w.operand(resized(x, 0, count))
            ),
        ]
    )()


# Windows. Not all of their kernels take doubles.


def window(w, x):
    """An image, and a window's size, stride and padding that fit it."""
    image = x if x.shape.rank == 4 else x[..., None]
    size = [w.rng.randint(1, min(n, 3)) for n in image.shape[1:3]]
    return image, size, w.rng.randint(1, 2), w.rng.choice(["SAME", "VALID"])


@step(3, ranks=IMAGES)
def convolve(w, x):
    if x.dtype != tf.float32:
        return None
    image, size, stride, padding = window(w, x)
    kernel = w.operand([*size, image.shape[-1], w.rng.randint(1, 3)])
    kernel /= math.prod(kernel.shape[:3])
    return w.rng.choice(
        [
            lambda: tf.nn.conv2d(image, kernel, stride, padding),
            lambda: tf.nn.depthwise_conv2d(image, kernel, [1, stride, stride, 1], padding),
            lambda: tf.nn.avg_pool2d(image, size, stride, padding),
        ]
    )()


@step(ranks=IMAGES, jumps=True, moves=True)
def max_pool(w, x):
    return tf.nn.max_pool2d(*window(w, x)) if x.dtype == tf.float32 else None


# Variables.


@step(4, ranks=ANY)
def variable(w, x):
    if not w.variables:
        return None
    v = w.rng.choice(w.variables)
    rows = w.indices([2], v.shape[0])
    w.rng.choice(
        [
            lambda: None,
            lambda: v.assign(tf.tanh(w.operand(v.shape))),
            lambda: v.assign_add(tf.tanh(w.operand(v.shape))),
            lambda: v.scatter_add(tf.IndexedSlices(w.operand(resized(v, 0, 2)), rows)),
            lambda: v[::2].assign(w.operand(v[::2].shape)),
        ]
    )()
    return tf.gather(v, rows) if w.rng.random() < 0.3 and not w.depth else v * 0.5


# Control flow.


@step(2, ranks=ANY, nests=True)
def branch(w, x):
    bodies = [lambda body=w.body(): body(x) for _ in range(w.rng.randint(2, 3))]  # noqa: B008
    choice = tf.reduce_sum(w.indices([3], 2))
    return tf.switch_case(choice, bodies) if bodies[2:] else tf.cond(choice > 1, *bodies)


@step(2, ranks=ANY, nests=True)
def loop(w, x):
    body, count = w.body(), w.rng.choice([0, 2, tf.reduce_sum(w.indices([3], 2))])
    return tf.while_loop(lambda i, _: i < count, lambda i, h: (i + 1, body(h)), (0, x))[1]


@step(2, nests=True)
def scan(w, x):
    body = w.body()
    if x.shape[0] > 8:
        return None
    return tf.map_fn(body, x) if w.rng.random() < 0.4 else tf.scan(body, x, w.operand(x.shape[1:]))


@step()
def unknown_sizes(w, x):
    def normalised(x):
        rows = tf.reshape(x, [tf.shape(x)[0], -1])
        return tf.reshape(
            tf.scan(lambda h, row: tf.tanh(h + row), rows), tf.shape(x)
        ) - tf.reduce_mean(x)

    signature = [tf.TensorSpec([None] * x.shape.rank, x.dtype)]
    return tf.ensure_shape(tf.function(normalised, signature, autograph=False)(x), x.shape)


@step(ranks=ANY, nests=True)
def call(w, x):
    if w.rng.random() < 0.5:
        return tf.function(w.body(), autograph=False)(x)
    return tf.recompute_grad(w.body(captures=False))(x)


# Chains of large intermediates, for the programs that are split in time.


def attend(w, x):
    rows = x.shape[-2] * w.rng.choice([1, 5, 7])
    long = tf.tanh(tf.einsum("ls,...sd->...ld", w.operand([rows, x.shape[-2]]), x))
    q, k, v = (w.relaid(long) if w.rng.random() < 0.4 else long for _ in "qkv")
    scores, places = tf.matmul(q, k, transpose_b=True), tf.range(rows)
    if w.rng.random() < 0.7:
        distances = places[:, None] - places
        mask = (distances >= w.rng.choice([0, 1])) & (distances < w.rng.choice([3, rows]))
        scores = tf.where(mask, scores, -1e9)
    weights = tf.nn.softmax(scores)
    if w.rng.random() < 0.3:
        weights = tf.nn.experimental.stateless_dropout(weights, 0.25, [1, 2])
    return (weights @ v)[..., : x.shape[-2], :]


def widen_and_reduce(w, x):
    wide = tf.sin(x[..., None] * w.operand([w.rng.choice([13, 40])]))
    reduce = w.rng.choice([tf.reduce_mean, tf.reduce_logsumexp, tf.math.reduce_variance])
    return reduce(w.relaid(wide) if w.rng.random() < 0.3 else wide, -1)


INFLATING = [Step(attend, ranks=MATRICES), Step(widen_and_reduce, ranks=range(1, 4))]
