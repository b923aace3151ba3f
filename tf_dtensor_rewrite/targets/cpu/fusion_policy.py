"""Which ops XLA may take, and which clusters repay a compilation.

Compiling costs tens of milliseconds a kernel on each device. XLA repays that where it keeps large
intermediates out of memory, where it updates a variable in place, and on the large matrix products
that oneDNN has not taken. A small cluster repays it if it comes often enough. Adam's 16 ops on one
vector of 128 items stay as they are, but on a hundred such vectors they become a hundred calls of
one compiled function.
"""

import math
from collections.abc import Sequence

import tensorflow as tf

from tf_dtensor_rewrite.graph import Node
from tf_dtensor_rewrite.graph.ops import PRODUCTS, VIEWS
from tf_dtensor_rewrite.targets.cpu.placement import is_on_cpu

# These give TensorFlow's answers on NaN and the infinities too. Left out because they do not:
# Max, Min, Maximum, Minimum and the gradients of Relu, Sqrt, Rsqrt and Reciprocal. A gather would
# clamp bad indices, and a random op would draw other numbers.
ELEMENTWISE = frozenset(
    """Abs Add AddN AddV2 BiasAdd Cast Cos DivNoNan Elu Equal Erf Erfc Exp Greater GreaterEqual Less
    LessEqual Log LogicalAnd LogicalNot LogicalOr Mul MulNoNan Neg NotEqual Pow RealDiv Div
    Reciprocal Relu Rsqrt SelectV2 Sigmoid SigmoidGrad Sin Sqrt Square SquaredDifference Sub Tanh
    TanhGrad""".split()
)
_UPDATES = ("AssignAddVariableOp", "AssignSubVariableOp")
_WRITES = ("AssignVariableOp", *_UPDATES)

# For each other op, the operands that XLA needs as constants.
_CONSTANTS = (
    dict.fromkeys("Softmax LogSoftmax BiasAddGrad Squeeze".split(), slice(0))
    | dict.fromkeys(_WRITES, slice(0))
    | dict.fromkeys("Reshape ExpandDims Sum Mean Tile BroadcastTo".split(), slice(1, None))
    | dict.fromkeys("Slice StridedSlice".split(), slice(1, None))
    | {"ConcatV2": slice(-1, None), "Split": slice(1), "Fill": slice(1)}
)

# For some ops, the producers of the first and of the second operand that XLA would merge with it.
# That would lose an overflow, as in log(exp(x)), or make one, as in a / b / c = a / (b * c).
_DIVISIONS, _POWERS = ("Div", "RealDiv", "Reciprocal"), ("Exp", "Pow", "Sqrt", "Rsqrt", "Square")
_BOTH = _DIVISIONS + _POWERS
_MERGED: dict[str, tuple[tuple[str, ...], ...]] = {
    **dict.fromkeys(("Log", "Sqrt", "Rsqrt", "Pow", "Reciprocal"), (_BOTH, ())),
    **dict.fromkeys(("Div", "RealDiv", "DivNoNan"), (_DIVISIONS, _BOTH)),
}

_FLOATS = (tf.float32, tf.float64)  # XLA keeps more bits of a shorter float than TensorFlow does.
_MIN_SAVED_BYTES = 1 << 21
_MIN_PRODUCT_FLOPS = 1 << 23

# What it costs to start an op, and a compiled call, as the bytes that could be written meanwhile.
_OP_BYTES = 1 << 14
_CALL_BYTES = 1 << 17

_QUICKLY_COMPILED_OPS = 32
"""A longer cluster takes longer to compile, and must save more in proportion."""


def family(node: Node) -> str:
    """The kind of cluster that a node may join: "product", "elementwise", or "" for none."""
    values = [*node.inputs, *node.outputs]
    if not node.device or not is_on_cpu(node) or not node.has_fixed_sizes:
        return ""
    if node.op in PRODUCTS:
        return "product" if node.output.dtype == tf.float32 else ""
    if node.op in _CONSTANTS:
        if any(value.const is None for value in node.inputs[_CONSTANTS[node.op]]):
            return ""
        values = [node.inputs[1] if node.op in _WRITES else node.output]
    elif node.op not in ELEMENTWISE or _changes_meaning(node):
        return ""
    if any(value.dtype not in _FLOATS and value.dtype != tf.bool for value in values):
        return ""
    # A scalar such as a learning rate stays out, or it would join all the clusters that it feeds.
    return "elementwise" if max(value.size for value in (*node.inputs, *values)) > 1 else ""


def _changes_meaning(node: Node) -> bool:
    """Whether XLA's algebraic rewrites could change what the op gives on NaN or on overflow."""
    is_mask = node.op in ("Cast", "SelectV2") and node.inputs[0].dtype == tf.bool
    if is_mask and all(value.const is not None for value in node.inputs[1:]):
        return True  # XLA would turn a product with the mask into a select, and lose 0 * NaN.
    makers = [value.node.op if value.node else "" for value in node.inputs]
    if node.op == "Mul":
        return makers == ["Exp", "Exp"]
    return any(maker in merged for maker, merged in zip(makers, _MERGED.get(node.op, ())))


def without_last_views(cluster: Sequence[Node]) -> list[Node]:
    """Leaves to TensorFlow the large views that nothing else in the cluster needs.

    XLA gives each result a buffer of its own, so it would write both `y` and `Reshape(y)`.
    """
    kept: list[Node] = []
    needed: set[Node] = set()
    for node in reversed(cluster):
        if node in needed or node.op not in VIEWS or node.output.nbytes <= _OP_BYTES:
            kept.append(node)
            needed.update(node.needs)
    return kept[::-1]


def is_worthwhile(cluster: Sequence[Node], repeats: int) -> bool:
    """Whether one compilation saves enough arithmetic or memory traffic, in `repeats` calls."""
    if cluster[0].op in PRODUCTS:
        return sum(map(_flops, cluster)) >= _MIN_PRODUCT_FLOPS
    if ELEMENTWISE.isdisjoint(node.op for node in cluster):
        return False  # XLA moves data item by item, where TensorFlow copies whole runs.
    # XLA still writes one result to memory, taken to be the largest, and saves writing the others.
    made = [node.output.nbytes for node in cluster if node.outputs and node.op not in VIEWS]
    made += [node.inputs[1].nbytes for node in cluster if node.op in _UPDATES]
    saved = sum(made) - max(made, default=0) + len(cluster) * _OP_BYTES - _CALL_BYTES
    return repeats * saved >= _MIN_SAVED_BYTES * max(1, len(cluster) / _QUICKLY_COMPILED_OPS)


def _flops(product: Node) -> float:
    """For [m, k] x [k, n], the three sizes multiply to (mkn)². A batch of b gives √b too many."""
    return 2 * math.sqrt(math.prod(value.size for value in (*product.inputs, product.output)))
