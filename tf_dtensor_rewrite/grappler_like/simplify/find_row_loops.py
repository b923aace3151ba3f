"""Finds loops over the rows of a sharded batch, so that each device runs only its own iterations.

    l = TensorListFromTensor(x: [data, -]); While { m[i] = f(l[i], w) }; y = TensorListStack(m)
    ->  y = MapRows[f](n, x, w)

`tf.map_fn` and its gradient trace to such loops, and so does `tf.vectorized_map` for an op that it
cannot vectorise. `row_function.py` decides whether the iterations are independent. Inside `MapRows`
nothing is divided any further, so a loop is only replaced where that pays: its rows are sharded,
and nothing that they share is sharded along other axes.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.grappler_like.simplify.row_function import DependentRowsError, RowLoop
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.targets.traits import traits_of


def find_row_loops(graph: Graph, propagate: Callable[[Graph], Graph]) -> Graph:
    """Replaces the loops. One that is replaced may show that the next has sharded rows too.

    Args:
        propagate: Gives layouts to the values of a graph. It is only ever given a copy.
    """
    while any(node.op in LOOPS for node in graph.walk()):
        loops = dict(_independent_loops(prune(graph)))
        layouts = _expected_layouts(graph, propagate) if loops else {}
        chosen = {node: loop.is_used for node, loop in loops.items() if _pays(loop, layouts)}
        if not chosen:
            break
        _replace(graph, chosen)
    return graph


def _independent_loops(graph: Graph) -> Iterator[tuple[Node, RowLoop]]:
    uses = graph.uses()
    for node in graph.nodes:
        if node.op in LOOPS:
            with contextlib.suppress(DependentRowsError):
                yield node, RowLoop(node, [uses[value] > 0 for value in node.outputs])
        for region in node.regions:
            yield from _independent_loops(region)


def _values(graph: Graph) -> Iterator[Value]:
    yield from graph.params
    for node in graph.nodes:
        yield from node.outputs
        for region in node.regions:
            yield from _values(region)


def _expected_layouts(graph: Graph, propagate: Callable[[Graph], Graph]) -> dict[Value, Layout]:
    trial = graph.copy()
    pairs = list(zip(_values(graph), _values(trial), strict=True))
    propagate(trial)
    return {value: copy.layout for value, copy in pairs if copy.layout}


def _pays(loop: RowLoop, layouts: Mapping[Value, Layout]) -> bool:
    rows = [layouts[value] for value in loop.mapped if value in layouts]
    batch_axes = {axis for layout in rows for axis in layout.dims[0]}
    other_axes = {
        axis for value in loop.sources if value in layouts for axis in layouts[value].axes
    }
    # A device counts its rows at run time, and a TPU's passes must see every op.
    is_static = any(traits_of(layout.mesh).needs_static_shapes for layout in rows)
    return bool(batch_axes) and other_axes <= batch_axes and not is_static


def _replace(graph: Graph, chosen: Mapping[Node, Sequence[bool]]) -> None:
    def visit(b: Builder, node: Node) -> list[Value] | None:
        if node in chosen:  # It is read again, since its operands may have been replaced.
            return RowLoop(node, chosen[node]).build(b)
        maker = node.inputs[0].node if node.op == "TensorListStack" else None
        if maker and maker.op == "TensorListFromTensor":
            return maker.inputs[:1]
        return None

    rewrite_nodes(graph, visit)
