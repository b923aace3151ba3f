"""Runs a step one micro-batch at a time, and gives the answer of the whole batch.

    h = MatMul(x, w); g = MatMul(x, h, transpose_a); AssignSub(w, g)
    ->  g = 0
        for i in range(count):
            h = MatMul(x[i], w); g += MatMul(x[i], h, transpose_a)
        AssignSub(w, g)

Each sweep (`sweeps.py`) is split in time and becomes one loop on whole tensors, which is then
planned like any other. If the loop spans meshes, lowering makes a pipeline of it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.cost.flops import is_product
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.effects import effect_edges
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.grappler_like.in_time.factor import Factor
from tf_dtensor_rewrite.grappler_like.in_time.split import Split, split
from tf_dtensor_rewrite.grappler_like.in_time.subgraph import call, extract, operands_of
from tf_dtensor_rewrite.grappler_like.microbatch.accumulate import accumulate, unplaced
from tf_dtensor_rewrite.grappler_like.microbatch.sweeps import Sweep, find_batch, find_sweeps
from tf_dtensor_rewrite.grappler_like.plan.assign_meshes import assign_meshes
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.layouts import Layout, block_size


class _Loop(NamedTuple):
    """A sweep, what it takes from other ops and gives to them, and its split."""

    sweep: Sweep
    operands: list[Value]
    results: list[Value]
    split: Split


def microbatch(graph: Graph, config: Config, propagate: Callable[[Graph], Graph]) -> Graph:
    """Puts each sweep in a loop. Every op must have its mesh.

    Args:
        propagate: Proposes layouts for a copy of the step. The loops keep to those.
    """
    if config.microbatches == 1:
        return graph
    batch = find_batch(graph)
    if batch.size == 1:  # As the last batch of an epoch may be.
        return graph
    loops = _split_sweeps(graph, batch, config.microbatches)
    for loop in loops:
        _refuse_pipelines_on_tpus(loop.sweep)
    twins = dict(zip(_values(graph), _values(trial := graph.copy())))
    propagate(trial)
    layouts = {value: twin.layout for value, twin in twins.items()}
    b, replaced = Builder(), dict[Value, Value]()
    for item in _in_order(graph.nodes, loops):
        if isinstance(item, Node):
            item.inputs = [replaced.get(value, value) for value in item.inputs]
            b.nodes.append(item)
        else:
            operands = [replaced.get(value, value) for value in item.operands]
            results = _add_loop(b, item, operands, layouts, config.schedule)
            replaced.update(zip(item.results, results))
    graph.nodes, graph.results = b.nodes, [replaced.get(value, value) for value in graph.results]
    return assign_meshes(prune(graph))


def _values(graph: Graph) -> list[Value]:
    return [*graph.params, *(value for node in graph.nodes for value in node.outputs)]


def _split_sweeps(graph: Graph, batch: Factor, count: int) -> list[_Loop]:
    """Splits every sweep.

    Only a rule's lowering shows that an op, such as a cumulative sum over the batch, needs other
    micro-batches than its own. So if a sweep cannot be split, its ops are tried one by one.
    """
    count = block_size(batch.size, block_size(batch.size, count))  # No micro-batch is empty.
    # An op that merges the batch with another dimension needs micro-batches of one size.
    even = next(n for n in range(count, batch.size + 1) if batch.size % n == 0)
    users, whole = graph.users(), set[Node]()

    def attempt(sweep: Sweep, counts: Iterable[int]) -> _Loop | None:
        members, operands = set(sweep.nodes), operands_of(sweep.nodes)
        made = [value for node in sweep.nodes for value in node.outputs]
        results = [v for v in made if v in graph.results or not members.issuperset(users[v])]
        part, factor = _extract(sweep.nodes, operands, results, batch)
        found = next(filter(None, (split(part, factor, each) for each in counts)), None)
        return _Loop(sweep, operands, results, found) if found else None

    while True:
        sweeps = find_sweeps(graph, batch, whole)
        loops = [attempt(sweep, dict.fromkeys([count, even])) for sweep in sweeps]
        if all(loops):
            return list(filter(None, loops))
        failed = [node for sweep, loop in zip(sweeps, loops) if not loop for node in sweep.nodes]
        whole.update(
            [node for node in failed if not attempt(Sweep([node], None), [even])] or failed
        )


def _extract(
    nodes: Sequence[Node], operands: Sequence[Value], results: Sequence[Value], batch: Factor
) -> tuple[Graph, Factor]:
    """A copy of some ops, and where the batch lies in it."""
    part = extract(nodes, operands, results)
    twins = list(zip(nodes, (node for node in part.nodes if node.op != "Const"), strict=True))
    ports = {
        new: [(v, dim) for v, (_, dim) in zip([*new.inputs, *new.outputs], batch.ports[old])]
        for old, new in twins
    }
    made = ((v, dim) for node, own in ports.items() for v, dim in own[len(node.inputs) :])
    dims = {value: dim for value, dim in made if dim is not None}
    return part, Factor({new: batch.letters[old] for old, new in twins}, ports, dims, batch.sizes)


def _refuse_pipelines_on_tpus(sweep: Sweep) -> None:
    meshes = list(dict.fromkeys(node.mesh for node in sweep.nodes if node.mesh))
    if len(meshes) > 1 and any(mesh.device_type == "TPU" for mesh in meshes):
        raise UnsupportedError(
            f"Config.microbatches would make a pipeline of {meshes}, but pipelines do not run on "
            "TPUs: a TPUStrategy runs one program on all its cores. Put the model on one mesh, "
            "where micro-batches accumulate its gradients."
        )


def _in_order(nodes: Sequence[Node], loops: Sequence[_Loop]) -> list[Node | _Loop]:
    """The loops, and the other ops as late as they can be, so that their results are not held.

    An effect that came before a sweep's products still does, unless it needs that sweep.
    """
    edges, places = effect_edges(nodes), {node: place for place, node in enumerate(nodes)}
    left = dict.fromkeys(nodes)
    ordered: list[Node | _Loop] = []
    for index, loop in enumerate(loops):
        blocked = {node for later in loops[index:] for node in later.sweep.nodes}
        for node in left:
            if not blocked.isdisjoint([*node.needs, *edges.get(node, ())]):
                blocked.add(node)
        end = max((places[node] for node in loop.sweep.nodes if is_product(node)), default=0)
        wanted = {n for n in left if places[n] < end and effect(n) > Effect.READ} - blocked
        wanted.update(loop.sweep.nodes)
        for node in reversed(left):
            if node in wanted:
                wanted.update(node.needs, edges.get(node, ()))
        ordered += [*(node for node in left if node in wanted and node not in blocked), loop]
        left = {node: None for node in left if node not in wanted}
    return [*ordered, *left]


def _add_loop(
    b: Builder,
    loop: _Loop,
    operands: Sequence[Value],
    layouts: dict[Value, Layout | None],
    schedule: str,
) -> list[Value]:
    """Adds the loop and what follows it, and returns the values that replace its results."""
    chunk, after = loop.split.chunk, loop.split.after
    for param, operand in zip(chunk.params[1:], loop.operands):
        param.layout = layouts[operand]
    _pass_layouts_back(after, [layouts[value] for value in loop.results])
    totals = [param.layout for param in after.params[len(operands) :]]
    b.at(loop.sweep.stall or loop.sweep.nodes[0])
    combined = accumulate(b, loop.split, operands, totals, schedule, bool(loop.sweep.stall))
    return call(b, unplaced(after), [*operands, *combined])


def _pass_layouts_back(after: Graph, layouts: Sequence[Layout | None]) -> None:
    """Gives each combined part the layout of the result that it becomes, by a cast or a trim."""
    for value, layout in zip(after.results, layouts):
        value.layout = layout
    for node in reversed(after.nodes):
        for value in node.inputs:
            if node.output.layout and value.rank == node.output.rank:
                value.layout = value.layout or node.output.layout
