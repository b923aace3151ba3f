"""Reshards a value once, where each of several variables that it updates would otherwise need it.

    g: [model]    Assign(m: [-], m + g); Assign(v: [-], v + g * g); Assign(w: [-], w - m / v)
    ->  whole = Relayout(g, [-]), and the same updates from that

The planner keeps work divided for as long as it can, so it would compute all three updates on
blocks and gather each. Gathering the gradient first moves a third of that.
"""

import collections
import dataclasses
from collections.abc import Iterator

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.grappler_like.plan.assignment import applicable_rule
from tf_dtensor_rewrite.layouts import Layout

_UPDATES = frozenset({"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"})


def add_shared_reshards(graph: Graph) -> bool:
    """Adds a Relayout after each such value of a propagated graph. Tells whether there was any."""
    needed: dict[Value, list[Layout]] = collections.defaultdict(list)
    for node in graph.nodes:
        if node.op in _UPDATES and (layout := node.inputs[0].layout):
            for source in _sharded_sources(node.inputs[1], layout):
                needed[source].append(layout)
    shared = {value: ks[0] for value, ks in needed.items() if len(ks) > 1 and len(set(ks)) == 1}

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if shared.keys().isdisjoint(node.outputs):
            return None
        b.nodes.append(node)
        return [_relayout(b, v, shared[v]) if v in shared else v for v in node.outputs]

    if shared:
        rewrite_nodes(graph, visit, regions=False)
    return bool(shared)


def _sharded_sources(update: Value, variable: Layout) -> Iterator[Value]:
    """The results from which an update inherits, item by item, axes that its variable lacks."""
    seen, stack = {update}, [update]
    while stack:
        value = stack.pop()
        layout, node = value.layout, value.node
        if not (node and layout and layout.mesh == variable.mesh and value.shape == update.shape):
            continue
        if set(layout.axes) <= set(variable.axes):
            continue
        found = applicable_rule(node)
        terms = zip(node.inputs, found[1].operands) if found else ()
        operands = [v for v, term in terms if found and term == found[1].results[value.index]]
        if operands and not any(operand.is_handle for operand in operands):
            stack += [operand for operand in dict.fromkeys(operands) if operand not in seen]
            seen.update(operands)
        elif not operands:
            yield value


def _relayout(b: Builder, value: Value, layout: Layout) -> Value:
    result = dataclasses.replace(value, layout=layout)
    return b.add("Relayout", [value], {"T": value.dtype, "layout": layout}, [result]).output
