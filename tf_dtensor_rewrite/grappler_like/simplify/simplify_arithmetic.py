"""Rewrites the roundabout arithmetic that gradients and layer libraries leave behind.

    Mul(Tile(g), y)                       ->      Mul(g, y)
    Sum(BatchMatMulV2(x, dy, adj_x), 0)   ->      Einsum(x, dy)
    MatMul(x, Transpose(w))               ->      MatMul(x, w, transpose_b)

Each rewrite computes the same products and sums, with fewer large tensors in between.
"""

import string
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ops import VIEWS

_BROADCASTING = """AddV2 Sub Mul RealDiv Div DivNoNan Neg Cast Minimum Maximum
    Greater GreaterEqual Less LessEqual LogicalAnd LogicalNot LogicalOr""".split()
_FLAGS = {"MatMul": ("transpose_a", "transpose_b"), "BatchMatMulV2": ("adj_x", "adj_y")}
_EINSUM_DTYPES = (tf.float32, tf.float64, tf.bfloat16, tf.float16)


def simplify_arithmetic(graph: Graph) -> Graph:
    users = graph.users()

    def visit(b: Builder, node: Node) -> list[Value] | None:
        rewrite = _REWRITES.get(node.op)
        if rewrite is None or not all(value.is_static for value in (*node.inputs, node.output)):
            return None
        if node.op == "Sum" and len(users.get(node.inputs[0], ())) > 1:
            return None
        if (simpler := rewrite(b, node)) is None:
            return None
        users.setdefault(simpler, []).extend(users.get(node.output, ()))
        return [simpler]

    return rewrite_nodes(graph, visit)


def _maker(value: Value, *ops: str) -> Node | None:
    return value.node if value.node and value.node.op in ops else None


def _before_broadcast(value: Value) -> Value:
    """What was repeated along dimensions of size 1 to make a value, or else the value."""
    if not (maker := _maker(value, "Tile", "BroadcastTo", "Fill")):
        return value
    source = maker.inputs[1] if maker.op == "Fill" else maker.inputs[0]
    pairs = zip(source.sizes[::-1], value.sizes[::-1])
    return source if source.is_static and all(n in (1, size) for n, size in pairs) else value


def _as_scalar(b: Builder, value: Value) -> Value:
    """A constant whose items are all one number, as that number. A mean's gradient starts so."""
    const = value.const
    if const is None or const.size < 2 or const.tobytes() != const.flat[:1].tobytes() * const.size:
        return value
    return b.const(const.flat[0], value.dtype)


def _broadcast_later(b: Builder, node: Node) -> Value | None:
    """Runs an elementwise op before the broadcasts that made its operands."""
    operands = list(map(_before_broadcast, node.inputs))
    if node.op == "Mul" and node.output.shape in (v.shape for v in operands if v.const is None):
        operands = [_as_scalar(b, value) for value in operands]
    # TensorFlow's kernels broadcast at most five dimensions.
    if operands == node.inputs or node.output.rank > 5 or not node.output.size:
        return None
    if node.op == "AddN":
        if node.output.dtype not in _EINSUM_DTYPES:
            return None
        full = [value for value in operands if value.shape == node.output.shape]
        terms = [value for value in operands if value not in full]
        result, *terms = terms + ([b.AddN(full)] if len(full) > 1 else full)
        for term in terms:
            result = b.AddV2(result, term)
    else:
        (result,) = b.emit(node.op, operands, node.attrs)
    return result if result.shape == node.output.shape else b.BroadcastTo(result, node.output.sizes)


def _ones_as_fill(b: Builder, node: Node) -> Value | None:
    """A mask that starts as `ones_like(scores)` then no longer seems to depend on the scores."""
    return b.Fill(b.shape(node.output), True) if node.output.dtype.is_bool else None


def _count_by_range(b: Builder, node: Node) -> Value | None:
    """The running sum of one integer is a range. Keras's attention layers number their rows so."""
    (x, axis), item = node.inputs, _before_broadcast(node.inputs[0])
    is_plain = x.dtype in (tf.int32, tf.int64) and not node.attrs["reverse"]
    if not is_plain or item.size != 1 or item is x or not x.size or axis.const is None:
        return None
    if not -x.rank <= (dim := axis.const.item()) < x.rank:
        return None
    places = b.iota(x.sizes[dim], dim % x.rank, x.rank, x.dtype)
    counts = places if node.attrs["exclusive"] else b.AddV2(places, 1)
    return b.BroadcastTo(b.Mul(counts, item), x.sizes)


def _select_by_small_mask(b: Builder, node: Node) -> Value | None:
    mask, *choices = node.inputs
    small = _before_broadcast(mask)
    is_full = node.output.shape in (value.shape for value in choices)
    return b.SelectV2(small, *choices) if small is not mask and is_full and mask.rank <= 5 else None


def _reshape_once(b: Builder, node: Node) -> Value | None:
    inner = _maker(node.inputs[0], *VIEWS)
    return b.view(node.inputs[0], node.output.sizes) if inner else None


def _matmul(b: Builder, node: Node) -> Value | None:
    if node.output.dtype not in _EINSUM_DTYPES:
        return None
    operands, attrs = list(node.inputs), dict(node.attrs)
    for index, flag in enumerate(_FLAGS[node.op]):
        rank, maker = operands[index].rank, _maker(operands[index], "Transpose")
        if maker and maker.inputs[1].tolist() == [*range(rank - 2), rank - 1, rank - 2]:
            operands[index], attrs[flag] = maker.inputs[0], not attrs[flag]
    if operands[0].rank > operands[1].rank == 2 and not attrs["adj_x"]:
        # Einsum makes this one product, where BatchMatMul makes one for each row of the batch.
        rows = string.ascii_uppercase[: operands[0].rank - 1]
        return b.Einsum(operands, equation=f"{rows}k,{'nk' if attrs['adj_y'] else 'kn'}->{rows}n")
    return b.emit(node.op, operands, attrs)[0] if operands != node.inputs else None


def _sum_of_products(b: Builder, node: Node) -> Value | None:
    """A sum over the batch of a batched product is one product, as in a weight's gradient."""
    product, axes = _maker(node.inputs[0], "BatchMatMulV2"), node.inputs[1].const
    if product is None or axes is None or node.output.dtype not in (tf.float32, tf.float64):
        return None
    (x, y), rank = product.inputs, product.output.rank
    summed = set((np.ravel(axes) % rank).tolist())
    if x.sizes[:-2] != y.sizes[:-2] or max(summed, default=rank) >= rank - 2:
        return None
    batch = string.ascii_uppercase[: rank - 2]
    kept = "".join(letter for dim, letter in enumerate(batch) if dim not in summed)
    left, right = "km" if product.attrs["adj_x"] else "mk", "nk" if product.attrs["adj_y"] else "kn"
    total = b.Einsum([x, y], equation=f"{batch}{left},{batch}{right}->{kept}mn")
    return b.reshape(total, node.output.sizes)


def _operands_in_result_order(b: Builder, node: Node) -> Value | None:
    """Einsum puts its first operand's dimensions first, and transposes if the result does not."""
    operands, result = node.attrs["equation"].split("->")
    if len(node.inputs) != 2 or "." in operands:
        return None
    first, second = operands.split(",")
    leading = next((label for label in result if (label in first) != (label in second)), None)
    if leading is None or leading in first:
        return None
    return b.Einsum(node.inputs[::-1], equation=f"{second},{first}->{result}")


_REWRITES: dict[str, Callable[[Builder, Node], Value | None]] = {
    **dict.fromkeys([*_BROADCASTING, "AddN"], _broadcast_later),
    **dict.fromkeys(_FLAGS, _matmul),
    "Reshape": _reshape_once,
    "OnesLike": _ones_as_fill,
    "Cumsum": _count_by_range,
    "SelectV2": _select_by_small_mask,
    "Sum": _sum_of_products,
    "Einsum": _operands_in_result_order,
}
