"""Follows one factor through a graph: from a dimension of a value to every op that shares it.

Starting from the rows of `s`, the search goes both ways through the ops' rules:

    s = MatMul(q, k, transpose_b)      m      so it reads the rows of q, and all of k
    p = Softmax(s)                     the first dimension
    dv = MatMul(p, do, transpose_a)    k      so it reads the rows of do, and sums over the factor

It does not go on from a parameter or a constant to their other users. Those are there whole, so
each op may cut them its own way, as when q and k are the same tensor.
"""

import dataclasses
import math
from collections.abc import Mapping

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.collectives.abstract import Collective
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.annotations import ANNOTATIONS, LIKES
from tf_dtensor_rewrite.graph.ops import MASKED_LOGITS
from tf_dtensor_rewrite.grappler_like.plan.assignment import applicable_rule
from tf_dtensor_rewrite.rules import Rule, Site
from tf_dtensor_rewrite.rules.notation import Factors, Term, bind, letters

CUTS_CHUNK = "_cuts_chunk"
"""Marks the Slice that takes a chunk of an operand. To an inner loop, that is a parameter."""

Port = tuple[Value, int | None]
"""An operand or a result of an op, and its dimension that has the factor, if any has."""


@dataclasses.dataclass(frozen=True)
class Factor:
    """Where a factor occurs.

    Attributes:
        letters: Its letter in the rule of each op that has it.
        ports: The operands and then the results of each of those ops.
        dims: Its dimension in each value that has it.
        sizes: Its sizes in those ops. They differ where it is merged with a minor factor.
    """

    letters: Mapping[Node, str]
    ports: Mapping[Node, list[Port]]
    dims: Mapping[Value, int]
    sizes: frozenset[int]

    @property
    def size(self) -> int:
        """The most chunks into which every op can be split evenly."""
        return math.gcd(*self.sizes)


def follow_factor(graph: Graph, seeds: Mapping[Value, int]) -> Factor:
    """The factor that lies along a given dimension of each of some values."""
    users, dims = graph.users(), dict(seeds)
    found: dict[Node, str] = {}
    ports: dict[Node, list[Port]] = {}
    sizes = set()
    stack = list(seeds)
    while stack:
        value = stack.pop()
        for node in [*filter(None, [value.node]), *users[value]]:
            if node in found or CUTS_CHUNK in node.attrs or not (rule := rule_in_time(node)):
                continue
            factors = rule[1]
            terms = list(zip([*node.inputs, *node.outputs], factors.operands + factors.results))
            major = next(term[dims[value]][:1] for port, term in terms if port is value)
            if major not in factors.sizes:
                continue
            found[node] = major
            sizes.add(factors.sizes[major])
            ports[node] = [(port, _dim_of(major, term)) for port, term in terms]
            for port, dim in ports[node]:
                if dim is not None and port not in dims:
                    dims[port] = dim
                    stack += [] if _is_there_whole(port) else [port]
    return Factor(found, ports, dims, frozenset(sizes))


def _is_there_whole(value: Value) -> bool:
    return value.node is None or value.const is not None or CUTS_CHUNK in value.node.attrs


def _dim_of(letter: str, term: Term) -> int | None:
    return next((dim for dim, factors in enumerate(term) if factors[:1] == letter), None)


def rule_in_time(node: Node) -> tuple[Rule, Factors] | None:
    """The op's sharding rule, or for an op that needs none on a mesh, the one for its chunks."""
    if not node.has_fixed_sizes or node.regions:
        return None
    if (mapping := _own_mapping(node)) is None:
        return applicable_rule(node)
    shapes = (tuple(value.shape for value in values) for values in (node.inputs, node.outputs))
    factors = bind(mapping, "", *shapes)
    return (Rule(mapping, lower=_on_chunk), factors) if factors else None


def has_own_mapping(node: Node) -> bool:
    return _own_mapping(node) is not None


def _own_mapping(node: Node) -> str | None:
    if node.op == MASKED_LOGITS:
        return "..._,..._->..._"
    if node.op in ANNOTATIONS:
        alike = node.op in LIKES and node.inputs[1].shape == node.output.shape
        return "...,...->..." if alike else "...->..."
    if node.op in abstract.KINDS and (collective := Collective.of(node)):
        moved = [dim for dim in (collective.join, collective.split) if dim is not None]
        term = letters(node.output.rank, moved, "_")
        return f"{term}->{term}"
    return None


def _on_chunk(site: Site) -> Value:
    node = site.node
    chunk = Value(node.output.dtype, site.local_shape())
    return site.b.add(node.op, site.inputs, node.attrs, [chunk]).output
