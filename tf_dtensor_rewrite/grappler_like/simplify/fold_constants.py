"""Infers every shape from those of the parameters, folds shape arithmetic, and drops repeats.

    n = Shape(x)[0]; y = Reshape(x, Pack(n, 3, 4))      ->      y = Reshape(x, [8, 3, 4])

This is also what specialises a function that was traced with unknown sizes.
"""

import functools
from collections.abc import Hashable, Sequence

import tensorflow as tf

from tf_dtensor_rewrite.graph import (
    Builder,
    Graph,
    Node,
    Value,
    containers,
    inference,
    ops,
    rewrite_nodes,
)
from tf_dtensor_rewrite.graph.inference import FOLD_LIMIT
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.graph.shapes import common_shape, merge_shapes
from tf_dtensor_rewrite.grappler_like.simplify.inline_calls import inline

_SHAPE_ONLY = frozenset({"Reshape", "BroadcastTo", "EnsureShape", "Tile"})


def fold_constants(graph: Graph) -> Graph:
    seen: dict[Hashable, Sequence[Value]] = {}

    def constant(b: Builder, value: Value) -> Value:
        assert value.const is not None
        if value.size > FOLD_LIMIT or value.const.dtype == object:
            return b.const(value.const, value.dtype)
        key = (value.dtype, value.shape, value.const.tobytes())
        if key not in seen:
            seen[key] = [b.const(value.const, value.dtype)]
        return seen[key][0]

    def visit(b: Builder, node: Node) -> Sequence[Value] | None:
        if node.regions:
            return _fold_loop(b, node) if node.op in LOOPS else _fold_branch(b, node)
        if node.op == "ShapeN":
            return [b.Shape(value, out_type=node.output.dtype) for value in node.inputs]
        if node.op != "Const":
            _refine(node)
        if node.outputs and all(value.const is not None for value in node.outputs):
            return [constant(b, value) for value in node.outputs]
        if _changes_nothing(node):
            return node.inputs[:1]
        if limit := _limit_that_always_wins(node):
            return [limit]
        if flattened := _flattened_for_first_item(node):
            return [b.Reshape(b.Slice(flattened, [0] * flattened.rank, [1] * flattened.rank), [1])]
        if ops.effect(node) or not node.inputs or any(value.is_handle for value in node.outputs):
            return None  # Two lists stay two: each has its own layout, and is changed in place.
        outputs = seen.setdefault((node.op, *node.attrs.items(), *node.inputs), node.outputs)
        return None if outputs is node.outputs else outputs

    return rewrite_nodes(graph, visit, regions=False)


def _refine(node: Node) -> None:
    try:
        inferred = inference.infer(node.op, node.inputs, node.attrs)
    except ValueError:
        # The operands do not fit. TensorFlow says so only if the op runs, so let it, unsharded.
        for value in node.outputs:
            value.shape = None
        return
    for value, found in zip(node.outputs, inferred):
        if value.dtype is tf.variant:
            value.shape = value.content = None  # Nothing that was traced says what it holds.
        value.shape = merge_shapes(found.shape, value.shape)
        value.content = found.content or value.content
        value.const, value.partial = found.const, found.partial


def _changes_nothing(node: Node) -> bool:
    if node.op in _SHAPE_ONLY:
        return node.output.is_static and node.output.shape == node.inputs[0].shape
    if node.op == "Transpose":
        return node.inputs[1].tolist() == list(range(node.inputs[0].rank))
    if node.op in ("Sum", "Mean"):
        return node.inputs[1].shape == (0,)
    return node.op == "Cast" and node.output.dtype == node.inputs[0].dtype


def _limit_that_always_wins(node: Node) -> Value | None:
    """The n of `minimum(n, maximum(n, x))`, which is how `bincount` gets a fixed number of bins."""
    if node.op != "Minimum" or not node.output.dtype.is_integer or node.output.shape != ():
        return None
    limit, inner = node.inputs[0], node.inputs[1].node
    if limit.const is None or not inner or inner.op != "Maximum":
        return None
    floor = inner.inputs[0].const
    return limit if floor is not None and floor >= limit.const else None


def _flattened_for_first_item(node: Node) -> Value | None:
    """The x of `reshape(x, [-1])[0:1]`. tf.recompute_grad writes that, and it would move all x."""
    flatten = node.inputs[0].node if node.op == "StridedSlice" else None
    if (
        flatten is None
        or flatten.op != "Reshape"
        or not flatten.output.rank == 1 == node.output.rank
    ):
        return None
    x, bounds = flatten.inputs[0], [value.tolist() for value in node.inputs[1:]]
    is_first = bounds == [[0], [1], [1]] and node.output.shape == (1,)
    return x if is_first and x.is_static and x.size and x.rank else None


def _fold_region(region: Graph, operands: Sequence[Value], fixed: Sequence[bool]) -> Graph:
    """Folds a region. A parameter that is `fixed` has its operand's value on every run."""
    b = Builder()
    first: dict[Value, Value] = {}
    same = []
    for param, operand, is_fixed in zip(region.params, operands, fixed):
        _set_type(param, operand)
        if is_fixed and operand.const is not None and operand.size <= FOLD_LIMIT:
            same.append(b.const(operand.const, operand.dtype))
        else:
            same.append(first.setdefault(operand, param) if is_fixed else param)
    region.results, region.nodes = inline(b, region, same), b.nodes
    return fold_constants(region)


def _fold_branch(b: Builder, node: Node) -> list[Value] | None:
    operands, choice = node.region_inputs, node.inputs[0].tolist()
    for region in node.regions:
        _fold_region(region, operands, [True] * len(operands))
    if isinstance(choice, int):
        index = choice  # A Case takes its last branch for an index out of range.
        if node.op.endswith("If"):
            index = 0 if choice else 1
        return inline(b, node.regions[index if 0 <= index < len(node.regions) else -1], operands)
    outputs = list(node.outputs)
    for index, output in enumerate(node.outputs):
        results = [region.results[index] for region in node.regions]
        _set_type(output, functools.reduce(_either, results))
        if all(result.node is None for result in results):
            passed = {operands[r.params.index(v)] for r, v in zip(node.regions, results)}
            outputs[index] = passed.pop() if len(passed) == 1 else output
    b.nodes.append(node)
    return outputs


def _fold_loop(b: Builder, node: Node) -> list[Value]:
    """Finds the shape that each carry has in every iteration, and folds the body for that.

    The first guess is the operand's shape. If a carry enters as [2, 3] and the body returns [4, 3],
    the guess becomes [None, 3] and the body is folded again, until no guess changes.
    """
    cond, body = node.regions
    fixed = [param is result for param, result in zip(body.params, body.results)]
    widened = node.inputs
    while True:
        carries = [v if is_fixed else _either(v, v) for v, is_fixed in zip(widened, fixed)]
        folded = _fold_region(body.copy(), carries, fixed)
        ends = zip(carries, folded.results, fixed)
        widened = [carry if is_fixed else _either(carry, end) for carry, end, is_fixed in ends]
        if list(map(_type, widened)) == list(map(_type, carries)):
            break
    folded.results = [
        p if is_fixed else r for p, r, is_fixed in zip(folded.params, folded.results, fixed)
    ]
    node.regions = (_fold_region(cond, carries, fixed), folded)
    for output, param in zip(node.outputs, folded.params):
        _set_type(output, param)
    b.nodes.append(node)
    ports = zip(node.inputs, node.outputs, folded.params, folded.results)
    return [operand if param is result else output for operand, output, param, result in ports]


def _either(first: Value, second: Value) -> Value:
    """What is sure of a value that may be one or the other."""
    if first.dtype is tf.variant:
        return containers.either(first, second)
    return Value(first.dtype, common_shape(first.shape, second.shape), first.content)


def _type(value: Value) -> Hashable:
    return value.shape, value.content, value.partial if value.is_handle else None


def _set_type(value: Value, source: Value) -> None:
    value.shape, value.content, value.partial = source.shape, source.content, source.partial
