"""Expands the ops on tensor lists and optionals that hold blocks.

l = TensorListReserve([8, 12], n); l = TensorListSetItem(l, i, x: [data, -])
->  l = TensorListReserve([2, 12], n); l = TensorListSetItem(l, i, x)
"""

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import block_length
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.graph.containers import access_of
from tf_dtensor_rewrite.grappler_like.expand.ops import local_value
from tf_dtensor_rewrite.grappler_like.plan.container_layouts import (
    ELEMENT_SHAPE,
    ELEMENTS,
    elements_layout,
)


def expand_container_op(b: Builder, node: Node, inputs: list[Value]) -> list[Value]:
    access, attrs = access_of(node.op), dict(node.attrs)
    attrs.pop(ELEMENT_SHAPE, None)
    outputs = [local_value(value, value.layout) for value in node.outputs]
    if ELEMENTS in attrs and access.shape is not None:
        inputs[access.shape] = _with_sharded_sizes(b, node, inputs[access.shape], local=True)
    if node.op == "OptionalGetValue" and ELEMENTS in attrs:
        attrs = attrs | {"output_shapes": (tf.TensorShape(outputs[0].shape),)}
    b.add(node.op, inputs, attrs, outputs)
    if node.op == "TensorListElementShape":
        # A size that is not known for sure is given as -1, which any list accepts.
        known = ELEMENTS in attrs
        whole = _with_sharded_sizes(b, node, outputs[0]) if known else b.Minimum(outputs[0], -1)
        return [whole]
    return outputs


def _with_sharded_sizes(b: Builder, node: Node, sizes: Value, *, local: bool = False) -> Value:
    """An element shape, or -1 for an unknown one, with the sharded dimensions' sizes put in."""
    layout, shape = elements_layout(node), tuple(node.attrs[ELEMENT_SHAPE])
    assert layout is not None
    known = [
        (block_length(b, size, count) if local else b.size(size)) if axes else 0
        for size, axes, count in zip(shape, layout.dims, layout.counts)
    ]
    is_sharded = b.const([bool(axes) for axes in layout.dims], tf.bool)
    return b.SelectV2(is_sharded, b.cast(b.Pack(known), sizes.dtype), sizes)
