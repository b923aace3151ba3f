"""Gives each device its own random numbers in the body of a `per_device` call.

    u = RandomUniform(shape)   ->   u = StatelessRandomUniformV2(shape, seed + axis_index)

The seed is drawn once for all devices, as for a sharded tensor outside.
"""

import tensorflow as tf

from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import PER_DEVICE, Effect, effect
from tf_dtensor_rewrite.graph.per_device import MARKER, Marker
from tf_dtensor_rewrite.layouts import Mesh
from tf_dtensor_rewrite.rules.stateful_random import STATELESS_FORMS, draw_seed, draw_with_seed


def draw_apart(body: Graph, mesh: Mesh) -> Graph:
    def visit(b: Builder, node: Node) -> list[Value] | None:
        if node.regions or effect(node) != Effect.DRAW or "seed" not in node.attrs:
            return None
        if node.op not in STATELESS_FORMS:
            raise UnsupportedError(
                f"{node.origin} would draw the same numbers on every device of per_device. Use its "
                "stateless form, with dr.collectives.axis_index in the seed."
            )
        marker = Marker("axis_index", mesh, tuple(mesh.axes))
        place = b.op(PER_DEVICE, [], T=tf.int32, **{MARKER: marker})
        seed = b.AddV2(draw_seed(b, node), b.cast(place, tf.int64))
        return [draw_with_seed(b, node, seed, node.inputs)]

    return rewrite_nodes(body, visit)
