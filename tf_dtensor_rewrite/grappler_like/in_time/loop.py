"""Runs the chunks of a Split one after another, in a While loop.

    total = 0
    for i in range(count):
        y_i, term = chunk(i, *operands)
        stack[i] = y_i
        total += term

A stack is updated in place. Short floats are added in float32. If the chunks start with
all-gathers, each trip runs those of the next chunk, which then arrives while this one is in use.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.collectives.block import cut, identity, zero
from tf_dtensor_rewrite.collectives.local import PAIRWISE
from tf_dtensor_rewrite.collectives.rows import join_rows
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.attrs import defaults
from tf_dtensor_rewrite.graph.ops import ON_EACH_DEVICE, STACKS_ROW
from tf_dtensor_rewrite.grappler_like.in_time.split import Split
from tf_dtensor_rewrite.grappler_like.in_time.subgraph import ancestors, call, extract, operands_of
from tf_dtensor_rewrite.layouts import Layout


def run_chunks(b: Builder, split: Split, operands: Sequence[Value]) -> list[Value]:
    """Adds the loop, and returns the combined parts that `split.after` takes."""
    fetch, compute = _gathers_apart(split.chunk)
    parts = list(zip(split.chunk.results, split.combinations))
    given, fetched_count = len(operands), len(fetch.results)

    def accumulate(b: Builder, index: Value, carries: Sequence[Value]) -> list[Value]:
        known, totals = carries[: given + fetched_count], carries[given + fetched_count :]
        made = call(b, compute, [index, *known])
        return [_combine(b, index, *each) for each in zip(totals, made, split.combinations)]

    def trip(b: Builder, index: Value, carries: Sequence[Value]) -> list[Value]:
        ahead = call(b, fetch, [b.AddV2(index, 1), *carries[:given]])
        return [*carries[:given], *ahead, *accumulate(b, index, carries)]

    first = call(b, fetch, [b.const(0), *operands])
    false = late_false(b, operands)
    carries = [*operands, *first, *(_start(b, false, split.count, *part) for part in parts)]
    if first:  # The last chunk has nothing to fetch, so it runs after the loop.
        carries = repeat(b, split.count - 1, carries, trip)
        totals = accumulate(b, b.const(split.count - 1), carries)
    else:
        totals = repeat(b, split.count, carries, trip)[given:]
    return [_finish(b, total, *part) for total, part in zip(totals, parts)]


def repeat(
    b: Builder,
    count: int,
    carries: Sequence[Value],
    trip: Callable[[Builder, Value, Sequence[Value]], Sequence[Value]],
) -> list[Value]:
    """Adds a While whose body is `trip(b, index, carries)`, and returns the last carries."""
    inputs = [b.const(0), *carries]
    cond, body = (Graph([value.like() for value in inputs]) for _ in range(2))
    cond.results = [builder_like(b, cond).Less(cond.params[0], count)]
    inner, (index, *params) = builder_like(b, body), body.params
    body.results = [inner.AddV2(index, 1), *trip(inner, index, params)]
    for start, param, result in zip(inputs, body.params, body.results):
        if param is result:  # The known entries of a slice's bounds stay known.
            param.partial = start.partial
    attrs = defaults("While") | {"parallel_iterations": 1}
    loop = b.add("While", inputs, attrs, [value.like() for value in inputs], (cond, body))
    ends = zip(inputs, loop.outputs, body.params, body.results)
    return [start if param is result else end for start, end, param, result in ends][1:]


def place_loop(loop: Node) -> None:
    """Says how the devices run a loop of a per-device program: in step only if they must."""
    assert loop.mesh is not None
    cond, body = loop.regions
    if not any(node.op in abstract.KINDS for node in body.walk()):
        loop.attrs = loop.attrs | {ON_EACH_DEVICE: True}
        return
    same = Layout.replicated(loop.mesh, 0)
    cond.results[0].layout = same
    for place, carry in enumerate(zip(cond.params, body.params, body.results, loop.outputs)):
        # Terms of a sum over all axes are the one layout in which every device has its own value.
        own = Layout.replicated(loop.mesh, carry[0].rank).with_pending(tuple(loop.mesh.axes))
        for value in carry:
            value.layout = own if place else same


def builder_like(b: Builder, graph: Graph) -> Builder:
    """A builder for a region, whose ops stand where those of `b` do."""
    inner = Builder(graph.nodes, b.mesh)
    inner.origin = b.origin
    return inner


def _gathers_apart(chunk: Graph) -> tuple[Graph, Graph]:
    """The all-gathers that only move operands, and the other ops, which also take their results."""
    gathers = [node for node in chunk.nodes if _is_first_gather(node, chunk)]
    fetched = [node.output for node in gathers]
    rest = ancestors([node for node in chunk.nodes if node not in gathers], chunk.results)
    assert set(operands_of(rest)) <= {*chunk.params, *fetched}
    return (
        extract(ancestors(chunk.nodes, fetched), chunk.params, fetched),
        extract(rest, [*chunk.params, *fetched], chunk.results),
    )


def _is_first_gather(node: Node, chunk: Graph) -> bool:
    if node.op != abstract.ALL_GATHER:
        return False
    earlier = ancestors(chunk.nodes, node.inputs)
    largest = max((value.size for each in earlier for value in each.outputs), default=0)
    return largest < node.output.size and not any(each.op in abstract.KINDS for each in earlier)


def late_false(b: Builder, operands: Sequence[Value]) -> Value:
    """False, but known only at run time.

    TensorFlow would fold a Fill of a constant, and keep several copies of it between calls.
    """
    floats = (v for v in operands if v.dtype.is_floating and v.const is None)
    usable = (v for v in floats if v.is_static and v.size)
    if (value := next(usable, None)) is None:
        return b.const(False)
    item = b.reshape(cut(b, value, dict.fromkeys(range(value.rank), range(1))), ())
    return b.Less(item, item)


def first_item(b: Builder, dtype: tf.DType, combination: int | str) -> Value:
    """The scalar that fills a stack or an accumulator at first, in the dtype that it is kept in."""
    if isinstance(combination, int):  # A GPU has no kernel that updates a stack of bfloat16.
        dtype = tf.float32 if dtype == tf.bfloat16 else dtype
        return b.const(zero(dtype), dtype)
    is_short = combination == "Add" and dtype.is_floating and dtype.size < 4
    dtype = tf.float32 if is_short else dtype
    return b.const(identity(combination, dtype), dtype)


def _start(b: Builder, false: Value, count: int, part: Value, combination: int | str) -> Value:
    shape = b.const([count, part.size]) if isinstance(combination, int) else b.shape(part)
    item = first_item(b, part.dtype, combination)
    return b.Fill(shape, b.SelectV2(false, item, item))


def _combine(b: Builder, index: Value, total: Value, part: Value, combination: int | str) -> Value:
    part = b.cast(part, total.dtype)
    if isinstance(combination, int):
        row = b.reshape(part, [1, part.size])
        stack = b.TensorScatterUpdate(total, b.Reshape(index, [1, 1]), row)
        assert stack.node is not None
        stack.node.attrs = stack.node.attrs | {STACKS_ROW: True}
        return stack
    return b.op(PAIRWISE[combination], total, part)


def _finish(b: Builder, total: Value, part: Value, combination: int | str) -> Value:
    total = b.cast(total, part.dtype)
    return join_rows(b, total, part.sizes, combination) if isinstance(combination, int) else total
