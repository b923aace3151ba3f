"""Which ops XLA may take, and which clusters are worth a compilation."""

from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.graph import Node

_ELEMENTWISE = frozenset(
    """Add AddN AddV2 BiasAdd BiasAddGrad Equal Exp Greater GreaterEqual Less LessEqual Log
    LogicalAnd LogicalNot LogicalOr Mul Neg NotEqual RealDiv Reciprocal ReluGrad Rsqrt RsqrtGrad
    SelectV2 Sigmoid SigmoidGrad Sqrt SqrtGrad Square SquaredDifference Sub Tanh TanhGrad Pack
    Unpack Squeeze Softmax MatMul BatchMatMulV2 Einsum""".split()
)
# Ops whose other operands XLA needs as constants, by the operands that hold data.
_SHAPING = dict.fromkeys(
    "Reshape Transpose ExpandDims Sum Mean Tile BroadcastTo Slice StridedSlice".split(),
    slice(1, None),
) | {"ConcatV2": slice(-1, None), "Split": slice(1), "Fill": slice(1)}
_DTYPES = (tf.float32, tf.float64, tf.int32, tf.int64, tf.bool)


def is_fusable(node: Node) -> bool:
    if node.op in _SHAPING:
        if any(value.const is None for value in node.inputs[_SHAPING[node.op]]):
            return False
    elif node.op not in _ELEMENTWISE:
        return False
    values = (*node.inputs, *node.outputs)
    return bool(node.device) and all(v.is_static and v.size and v.dtype in _DTYPES for v in values)


def is_worthwhile(cluster: Sequence[Node]) -> bool:
    return len(cluster) >= 8
