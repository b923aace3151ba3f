"""Gives a dimension its axes back, once the dimension that won them has been summed away.

On a sharded sequence, the queries and the keys both want the axis, and only one can have it:

    s = Einsum("qd,kd->qk", q, k)         [seq, -], and k has given up seq
    ds = ...                              the same, item by item
    dk = Einsum("qk,qd->kd", ds, q)       q is summed away, so k gets seq back: [seq, -]

The sum is then a reduce-scatter, and the gradient lies as the keys did. Proposed as whole, it would
take on the axes of the next weight that it meets, and hand those to the rest of the backward pass.
"""

from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.graph.ops import PRODUCTS
from tf_dtensor_rewrite.grappler_like.plan.assignment import Port, applicable_rule
from tf_dtensor_rewrite.layouts import Axes


class GivenUpAxes:
    """Is shown each op of the sweep forwards, once its results have inherited their layouts."""

    def __init__(self) -> None:
        self._given_up: dict[Value, tuple[Axes, ...]] = {}

    def follow(self, node: Node) -> None:
        starts = node.op in PRODUCTS and all(Port.of(v, None).is_activation for v in node.inputs)
        if not starts and self._given_up.keys().isdisjoint(node.inputs):
            return
        if len(node.outputs) != 1 or not (found := applicable_rule(node)):
            return
        wanted: dict[str, Axes] = {}
        for value, term in zip(node.inputs, found[1].operands):
            own = value.layout.dims if starts and value.layout else ()
            for dims in (own, self._given_up.get(value, ())):
                wanted |= {factors: axes for factors, axes in zip(term, dims) if factors and axes}
        result, missing = node.output, []
        for dim, factors in enumerate(found[1].results[0]):
            assert result.layout is not None
            axes = () if result.layout.dims[dim] else wanted.get(factors, ())
            if axes and set(axes).isdisjoint(result.layout.axes):
                result.layout, axes = result.layout.with_dim(dim, axes), ()
            missing.append(axes)
        if any(missing):
            self._given_up[result] = tuple(missing)
