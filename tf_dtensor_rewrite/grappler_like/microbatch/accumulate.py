"""Builds the loop over the micro-batches of one sweep, on whole tensors, and pins its layouts.

With FSDP on the axis `data`, the planner then makes this of it:

    xs[-, data, -] = the batch, with one micro-batch in each row    resharded once
    total[data, -] = 0                                              each device has its block only
    for i in range(count):
        W = AllGather(w); ...; total += ReduceScatter(g)

The total of a replicated weight stays a pending sum, which is taken once, after the loop.
"""

from collections.abc import Sequence

from tf_dtensor_rewrite.collectives.local import combine
from tf_dtensor_rewrite.cost.pipelines.tasks import MICROBATCHES, SCHEDULE, STALLED
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.grappler_like.in_time.factor import CUTS_CHUNK
from tf_dtensor_rewrite.grappler_like.in_time.loop import first_item, late_false, repeat
from tf_dtensor_rewrite.grappler_like.in_time.split import Split
from tf_dtensor_rewrite.grappler_like.in_time.subgraph import (
    call,
    descendants,
    extract,
    operands_of,
)
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.layouts import Layout, Mesh
from tf_dtensor_rewrite.rules.elementwise import WIDENS_TERM


def accumulate(
    b: Builder,
    split: Split,
    operands: Sequence[Value],
    layouts: Sequence[Layout | None],
    schedule: str,
    is_stalled: bool,
) -> list[Value]:
    """Adds the loop, and returns the combined parts that `split.after` takes.

    Args:
        split: The parameters of its chunk have the layouts of the operands.
        layouts: Those that are wanted of the combined parts.
    """
    origin = b.origin
    batch_axes = _stack_operands(split.chunk, split.count)
    before, chunk, meshes = _hoist(split.chunk)
    given = call(b, before, operands)
    totals = [_Total(*each, batch_axes) for each in zip(chunk.results, split.combinations, layouts)]
    placed = list(zip(operands, (param.layout for param in split.chunk.params[1:])))
    falses = {mesh: _late_false_on(_on(b, mesh), placed) for mesh in meshes}
    starts = [total.start(b, falses[total.mesh], split.count) for total in totals]
    counters = [_on(b, mesh).const(0) for mesh in meshes]

    def trip(b: Builder, _: Value, carries: Sequence[Value]) -> list[Value]:
        known, held = carries[: -len(totals)], carries[-len(totals) :]
        indices = dict(zip(meshes, known))
        parts = call(b, chunk, known)
        added = [t.add(b, indices[t.mesh], *pair) for t, *pair in zip(totals, held, parts)]
        counted = [_on(b, mesh).AddV2(index, 1) for mesh, index in indices.items()]
        return [*counted, *known[len(meshes) :], *added]

    b.mesh, b.origin = meshes[0], origin
    ends = repeat(b, split.count, [*counters, *given, *starts], trip)[-len(totals) :]
    loop = b.nodes[-1]
    loop.attrs = loop.attrs | {MICROBATCHES: split.count, SCHEDULE: schedule, STALLED: is_stalled}
    return [total.finish(b, end) for total, end in zip(totals, ends)]


def unplaced(graph: Graph) -> Graph:
    """Leaves the ops that pad, stack and trim to run wherever their operands lie."""
    for node in graph.nodes:
        node.mesh = None
        for value in node.outputs:
            value.layout = None
    return graph


def _late_false_on(b: Builder, operands: Sequence[tuple[Value, Layout | None]]) -> Value:
    """Takes it from an operand on the builder's mesh, and if it can from one that is replicated."""
    own = [(value, layout) for value, layout in operands if layout and layout.mesh == b.mesh]
    return late_false(b, [value for value, _ in sorted(own, key=lambda pair: len(pair[1].axes))])


def _stack_operands(chunk: Graph, count: int) -> set[str]:
    """Has a chunk take its part of an operand from a stack. Returns the axes that shard the batch.

    A slice at a place that only the run knows would gather a sharded batch. In the stack, each
    micro-batch is itself spread over the devices.
    """
    index, axes = chunk.params[0], set[str]()
    varying = set(descendants(chunk.nodes, [index]))

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if node not in varying and node.op == "ConcatV2":  # It pads an uneven batch.
            node.output.layout = node.inputs[0].layout
        if CUTS_CHUNK not in node.attrs or node.inputs[0].node in varying:
            return None
        whole, sizes = node.inputs[0], node.output.sizes
        dim = next((d for d, size in enumerate(sizes) if size != whole.sizes[d]), None)
        if whole.layout is None or dim is None:
            return None
        axes.update(whole.layout.dims[dim])
        stack = _on(b, whole.layout.mesh).Reshape(whole, [*sizes[:dim], count, *sizes[dim:]])
        return [b.GatherV2(_pin(b, stack, _stacked(whole.layout, dim)), index, dim)]

    prune(rewrite_nodes(chunk, visit))
    return axes


def _hoist(chunk: Graph) -> tuple[Graph, Graph, list[Mesh]]:
    """The ops that are the same for all micro-batches, the others, and the meshes of those.

    The second graph takes the index once on each mesh, so that no stage waits for another's
    counter, and then the results of the first.
    """
    index, *params = chunk.params
    # A part may be the same for all, as the rows of a broadcast are. It still needs an op here.
    parts = {part.node for part in chunk.results}
    reached = set(descendants(chunk.nodes, [index, *chunk.results]))
    varying = [node for node in chunk.nodes if node in reached or node in parts]
    given = [value for value in operands_of(varying, chunk.results) if value is not index]
    fixed = set(chunk.nodes).difference(varying)
    before = unplaced(extract([node for node in chunk.nodes if node in fixed], params, given))
    indices = {node.mesh: index.like() for node in varying if node.mesh}
    b, views = Builder(), {}
    for value in given:
        # The planner moves the reshard of a parameter out of a loop, but not that of a view of it.
        if value.layout and value.layout.axes:
            views[value] = _on(b, value.layout.mesh).Reshape(value, value.sizes)
    for node in varying:
        assert node.mesh is not None
        node.inputs = [indices[node.mesh] if v is index else views.get(v, v) for v in node.inputs]
    rest = extract([*b.nodes, *varying], [*indices.values(), *given], chunk.results)
    return before, rest, list(indices)


class _Total:
    """What the loop carries for one part: a stack of the micro-batches, or their reduction."""

    def __init__(
        self, part: Value, combination: int | str, layout: Layout | None, batch_axes: set[str]
    ) -> None:
        assert part.node is not None
        assert part.node.mesh is not None
        self.mesh = part.node.mesh
        self._part, self._maker, self._combination = part, part.node, combination
        self._layout = layout or Layout.replicated(self.mesh, part.rank)
        self._stays_pending = not batch_axes.issubset(self._layout.axes)

    def start(self, b: Builder, false: Value, count: int) -> Value:
        sizes, layout = self._part.sizes, self._layout
        if isinstance(self._combination, int):
            sizes, layout = (count, *sizes), _stacked(layout, 0)
        filling = first_item(b.at(self._maker), self._part.dtype, self._combination)
        return _pin(b, b.Fill(sizes, b.SelectV2(false, filling, filling)), layout)

    def add(self, b: Builder, index: Value, total: Value, part: Value) -> Value:
        b.at(self._maker)
        if part.dtype != total.dtype:
            marks = {WIDENS_TERM: True} if self._stays_pending else {}
            part = b.Cast(part, DstT=total.dtype, **marks)
        if isinstance(self._combination, int):
            return b.TensorScatterUpdate(total, b.Reshape(index, [1, 1]), b.ExpandDims(part, 0))
        return combine(b, [total, part], self._combination)

    def finish(self, b: Builder, total: Value) -> Value:
        total = b.at(self._maker).cast(total, self._part.dtype)
        if not isinstance(dim := self._combination, int):
            return total
        sizes = list(self._part.sizes)
        sizes[dim] *= total.sizes[0]
        if dim:
            total = b.Transpose(total, [*range(1, dim + 1), 0, *range(dim + 1, total.rank)])
        return _pin(b, b.Reshape(total, sizes), self._layout)


def _on(b: Builder, mesh: Mesh) -> Builder:
    b.mesh = mesh
    return b


def _stacked(layout: Layout, dim: int) -> Layout:
    return Layout.of(layout.mesh, [*layout.dims[:dim], (), *layout.dims[dim:]])


def _pin(b: Builder, value: Value, layout: Layout) -> Value:
    return b.add("Relayout", [value], {"T": value.dtype, "layout": layout}, [value.like()]).output
