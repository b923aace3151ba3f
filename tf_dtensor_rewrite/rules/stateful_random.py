"""Stateful random numbers: one seed is drawn for all devices, and each block gets its own stream.

An op whose result is not sharded needs no rule. It runs once, so its replicas agree too.
"""

from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import block_index
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.rules.notation import letters
from tf_dtensor_rewrite.rules.random import PHILOX
from tf_dtensor_rewrite.rules.rule import Rule, rule
from tf_dtensor_rewrite.rules.site import Site

SMALL = 1 << 16
"""A seeded stateful op of at most this many numbers runs whole, and gives TensorFlow's own."""

STATELESS_FORMS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}


@rule(" ".join(STATELESS_FORMS))
def stateful(node: Node) -> Rule | None:
    def lower(site: Site) -> Value:
        seed, (shape, *limits) = _block_seed(site), site.inputs
        return draw_with_seed(site.b, node, seed, [site.shape_vector(shape), *limits])

    return None if _runs_whole(node, node.output) else Rule("*->...", lower=lower)


@rule("Multinomial")
def multinomial(node: Node) -> Rule | None:
    def lower(site: Site) -> Value:
        seed, dtype = _block_seed(site), node.output.dtype
        return site.b.StatelessMultinomial(*site.inputs, seed, output_dtype=dtype)

    return None if _runs_whole(node, node.inputs[0]) else Rule("b_->b_", lower=lower)


@rule("RandomGamma RandomPoissonV2")
def parameterised(node: Node) -> Rule | None:
    """The result has the dimensions that were asked for, and then those of the parameter."""
    op = "StatelessRandomGammaV2" if node.op == "RandomGamma" else "StatelessRandomPoisson"

    def lower(site: Site) -> Value:
        b, parameter = site.b, site.masked(1, 1)
        operands = [site.local_shape(), _block_seed(site), parameter]
        return b.op(op, *operands, dtype=node.output.dtype)

    if _runs_whole(node, node.output) or not node.output.is_static:
        return None
    rank, asked = node.output.rank, node.output.rank - node.inputs[1].rank
    return Rule(f"*,{letters(rank)[asked:]}->{letters(rank)}", lower=lower)


def _runs_whole(node: Node, numbers: Value) -> bool:
    return bool(node.attrs["seed"] or node.attrs["seed2"]) and numbers.size <= SMALL


def draw_seed(b: Builder, node: Node) -> Value:
    """A seed for a stateless op, which follows the seeds of a stateful one."""
    seeds = {name: node.attrs[name] for name in ("seed", "seed2")}
    return b.RandomUniformInt([2], b.const(0, tf.int64), 2**62, **seeds)


def draw_with_seed(b: Builder, node: Node, seed: Value, operands: Sequence[Value]) -> Value:
    """The stateless form of one of `STATELESS_FORMS`."""
    (shape, *limits), (key, counter) = operands, b.StatelessRandomGetKeyCounter(seed)
    stateless = STATELESS_FORMS[node.op]
    return b.op(stateless, shape, key, counter, PHILOX, *limits, dtype=node.output.dtype)


def _block_seed(site: Site) -> Value:
    """A fresh seed on each run, which the replicas of a block share and other blocks do not."""
    b, drawn = site.b, draw_seed(site.b, site.node)
    b.nodes[-1].once, drawn.layout = True, Layout.replicated(site.mesh, 1)
    return b.AddV2(drawn, b.cast(block_index(b, site.layouts[0].axes), tf.int64))
