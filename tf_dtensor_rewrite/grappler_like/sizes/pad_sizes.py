"""Pads every size that varies to a fixed one, for devices that need static shapes.

    y = Sum(Exp(x: [n0, 8]), 0)    ->    y = Sum(SelectV2(Range(16) < n0, Exp(x: [16, 8]), 0), 0)

As in a block, padding is arbitrary, and is masked by whatever could see it. An op's rule tells what
that takes: a factor that could be sharded unevenly can be padded too. The other ops that can be
padded are in `padded_ops.py`. For any beyond those the pass raises, and the size is specialised.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from tf_dtensor_rewrite.collectives.block import identity
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS
from tf_dtensor_rewrite.grappler_like.sizes.analysis import Analysis
from tf_dtensor_rewrite.grappler_like.sizes.facts import Facts, Guards
from tf_dtensor_rewrite.grappler_like.sizes.infer_sizes import infer_sizes_of_parts
from tf_dtensor_rewrite.grappler_like.sizes.padded_ops import PADDED_OPS, PaddedOp
from tf_dtensor_rewrite.grappler_like.sizes.padding import Padding, require
from tf_dtensor_rewrite.layouts.sizes import Size, static_shape
from tf_dtensor_rewrite.rules import rule_for
from tf_dtensor_rewrite.rules.rule import build

# The lowerings of these rules mask operand 1 themselves, with this index.
_INDICES = dict.fromkeys(["Gather", "GatherV2", "ResourceGather", "GatherNd", "InTopKV2"], 0)
_INDICES |= {f"UnsortedSegment{kind}": -1 for kind in ("Sum", "Prod", "Max", "Min")}


def pad_sizes(graph: Graph, capacities: Mapping[str, int], guards: Guards) -> Graph:
    """A new graph with static shapes. Its first parameters still give the true sizes.

    Args:
        graph: The result of `infer_sizes`. It is not changed.
        capacities: What each symbol is padded to, by name.
    """
    graph, b, padding = graph.copy(), Builder(), Padding(capacities)
    params = [dataclasses.replace(value, symbolic=None, symbol=None) for value in graph.params]
    for param, value in zip(params, graph.params):
        param.shape = padding.shape(value) if value.symbolic else value.shape
    b.symbols = {old.symbol: new for old, new in zip(graph.params, params) if old.symbol}
    results = Padder(b, padding, guards, Analysis(graph, guards).facts).function(graph, params)
    require(all(map(padding.has_items_first, graph.results)), "a function that returns merged rows")
    return dataclasses.replace(graph, params=params, nodes=b.nodes, results=results)


@dataclasses.dataclass
class Padder:
    """Builds ops on padded operands. It raises an UnsupportedError where that would be wrong."""

    b: Builder
    padding: Padding
    guards: Guards
    facts: Mapping[Value, Facts]

    def function(self, graph: Graph, operands: Sequence[Value]) -> list[Value]:
        """Adds a graph's padded ops, and returns its padded results."""
        padded = dict(zip(graph.params, operands))
        for node in graph.nodes:
            inputs = [padded[value] for value in node.inputs]
            padded.update(zip(node.outputs, self.node(node, inputs), strict=True))
        return [padded[value] for value in graph.results]

    def node(self, node: Node, inputs: list[Value]) -> list[Value]:
        """Adds one padded op, and returns its padded results."""
        b = self.b.at(node)
        inner = [each for region in node.regions for each in region.walk()]
        if not any(v.symbolic for each in (node, *inner) for v in (*each.inputs, *each.outputs)):
            outputs = [dataclasses.replace(value) for value in node.outputs]
            return b.add(node.op, inputs, node.attrs, outputs, node.regions).outputs
        require(not node.regions, "a loop or a branch")
        for new, old in zip(inputs, node.inputs):
            require(new.is_handle or new.shape == static_shape(self.padding.shape(old)), node.op)
        if node.op in ANNOTATIONS:
            return b.add(node.op, inputs, node.attrs, [inputs[0].like()]).outputs
        op = PaddedOp(b, node, self.padding, self.guards, self.facts, inputs, dict(node.attrs))
        outputs = PADDED_OPS.get(node.op, self._by_rule)(op)
        for new, old in zip(outputs, node.outputs):
            op.require(new.shape == static_shape(self.padding.shape(old)))
        return outputs

    def _by_rule(self, op: PaddedOp) -> list[Value]:
        node, found = op.node, rule_for(op.node)
        op.require(found)
        assert found is not None
        rule, factors = found
        for term, value in zip(factors.operands + factors.results, node.inputs + node.outputs):
            varying = [dim for dim, size in zip(term, value.dims) if isinstance(size, Size)]
            op.require(all(dim in factors.varying for dim in varying))
        if rule.decompose and not factors.varying.keys().isdisjoint(rule.awkward):
            params = [dataclasses.replace(value, node=None) for value in node.inputs]
            parts = Graph(params)
            parts.results = build(rule.decompose, Builder(parts.nodes).at(node), node, *params)
            return self.function(infer_sizes_of_parts(parts, node), op.inputs)

        reduced = factors.varying.keys() & set("".join(factors.reduced))
        if node.op in _INDICES:
            op.mask(1, _INDICES[node.op])
            return op.emit()
        op.require(not reduced or (rule.reduction and not rule.lower))
        for index, (term, value) in enumerate(zip(factors.operands, node.inputs)):
            if index in rule.padding:
                fill = rule.padding[index]
                op.mask(index, fill(op.b, op.inputs[index]) if callable(fill) else fill)
            elif rule.reduction and not reduced.isdisjoint(term):
                dims = [dim for dim, factor in enumerate(term) if factor in reduced]
                op.mask(index, identity(rule.reduction, value.dtype), dims)
        if rule.shape_operand is not None:
            op.replace(rule.shape_operand, op.shape)
        return op.emit()
