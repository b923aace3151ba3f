"""Stateful random numbers: one seed is drawn for all devices, and each block gets its own stream.

An op whose result is not sharded needs no rule. It runs once, so its replicas agree too.
"""

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import block_index
from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.rules.notation import letters
from tf_dtensor_rewrite.rules.random import PHILOX
from tf_dtensor_rewrite.rules.rule import Rule, rule
from tf_dtensor_rewrite.rules.site import Site

SMALL = 1 << 16
"""A seeded stateful op of at most this many numbers runs whole, and gives TensorFlow's own."""

_STATEFUL = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}


@rule(" ".join(_STATEFUL))
def stateful(node: Node) -> Rule | None:
    def lower(site: Site) -> Value:
        b, (shape, *limits) = site.b, site.inputs
        key, counter = b.StatelessRandomGetKeyCounter(_block_seed(site))
        operands = [site.shape_vector(shape), key, counter, PHILOX, *limits]
        return b.op(_STATEFUL[node.op], *operands, dtype=node.output.dtype)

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


def _block_seed(site: Site) -> Value:
    """A fresh seed on each run, which the replicas of a block share and other blocks do not."""
    b, seeds = site.b, {name: site.node.attrs[name] for name in ("seed", "seed2")}
    drawn = b.RandomUniformInt([2], b.const(0, tf.int64), 2**62, **seeds)
    b.nodes[-1].once, drawn.layout = True, Layout.replicated(site.mesh, 1)
    return b.AddV2(drawn, b.cast(block_index(b, site.layouts[0].axes), tf.int64))
