"""Stateless random numbers. Each device makes its own part, and nothing is communicated.

The op becomes a `RandomBlock`, which says where in the whole result its block starts. That op can
be split again, into chunks, until `random_blocks.py` writes it in TensorFlow's own ops.
"""

import math
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.collectives import planner
from tf_dtensor_rewrite.collectives.block import Block, offset, resize
from tf_dtensor_rewrite.graph import Value
from tf_dtensor_rewrite.graph.ops import RANDOM_BLOCK
from tf_dtensor_rewrite.rules.rule import Rule, register_rule
from tf_dtensor_rewrite.rules.site import Site

PHILOX = 1


def _stateless(site: Site) -> Value:
    b, layout, shape = site.b, site.layouts[0], site.node.output.sizes
    if max(layout.counts, default=1) == 1 or not all(shape):
        return planner.reshard(b, Block(site.apply()[0], layout.whole(), shape), layout).value
    op, operands = site.node.op, site.inputs[1:]
    if not op.endswith("V2"):
        key, counter = b.StatelessRandomGetKeyCounter(operands[0])
        op, operands = f"{op}V2", [key, counter, b.const(PHILOX), *operands[1:]]
    origin = [b.const(0, tf.int64)] * len(shape)
    attrs = {"dtype": site.node.output.dtype, "_op": op, "_shape": shape, "_ends": shape}
    attrs["_steps"] = (0,) * len(shape)
    return _block_within(site, [*origin, *operands], attrs)


def _block_within(site: Site, inputs: list[Value], attrs: dict[str, Any]) -> Value:
    """This device's part of a block of random numbers.

    The op's first operands are the block's start along each dimension, and the others those of the
    stateless op `_op`, after its shape. `_shape` is that of all the numbers. Along each dimension,
    blocks start at multiples of `_steps`, and with their padding reach no further than `_ends`.
    """
    b, layout, shape, local = site.b, site.layouts[0], site.node.output.sizes, site.local_shape()
    starts = [b.AddV2(inputs[d], offset(b, layout, shape, d, tf.int64)) for d in range(len(shape))]
    padding = [size * count - whole for size, count, whole in zip(local, layout.counts, shape)]
    inputs = [*starts, *inputs[len(shape) :]]
    attrs = attrs | {
        "Tin": tuple(value.dtype for value in inputs),
        "_ends": tuple(end + extra for end, extra in zip(attrs["_ends"], padding)),
        "_steps": tuple(map(math.gcd, attrs["_steps"], local)),
        "_shares_memory": site.mesh.shares_memory,
    }
    return b.add(RANDOM_BLOCK, inputs, attrs, [Value(attrs["dtype"], local)]).output


register_rule(
    RANDOM_BLOCK,
    Rule("*->...", lower=lambda site: _block_within(site, site.inputs, site.node.attrs)),
)
register_rule(
    """StatelessRandomUniform StatelessRandomUniformInt StatelessRandomUniformFullInt
    StatelessRandomNormal StatelessTruncatedNormal StatelessRandomUniformV2
    StatelessRandomUniformIntV2 StatelessRandomUniformFullIntV2 StatelessRandomNormalV2
    StatelessTruncatedNormalV2""",
    Rule("*->...", lower=_stateless),
)


# Keys and counters are a few words, which every device works out for itself.
register_rule("StatelessRandomGetKeyCounter RngReadAndSkip", "*->*")


def _multinomial(site: Site) -> Value:
    """The kernel's numbers depend on how it splits the batch among threads, and so on its size.

    Each device therefore repeats its block up to that size, and keeps its own rows of the result.
    A row's draws do not depend on what the other rows hold.
    """
    b, (logits, layout, shape) = site.b, site.blocks[0]
    batch = resize(b, b.Tile(logits, [layout.counts[0], 1]), 0, shape[0])
    (draws,) = site.apply({0: batch})
    whole = Block(draws, site.layouts[0].whole(), site.node.output.sizes)
    return planner.reshard(b, whole, site.layouts[0]).value


register_rule("StatelessMultinomial", Rule("b_->b_", lower=_multinomial))
