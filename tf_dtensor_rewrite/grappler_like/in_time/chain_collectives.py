"""Extends a chain by the collectives around it, so that they too can run chunk by chunk.

On a sharded sequence, each device attends with its own queries to all keys and values:

    k = AllGather(k_own); ...; dk_own = ReduceScatter(dk)
    ->  for each few heads h: k_h = AllGather(k_own[h]); ...; dk_own[h] = ReduceScatter(dk_h)

A device then holds the whole sequence for only a few heads, and the next arrive meanwhile.
"""

from collections.abc import Container, Mapping

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.cost.flops import is_product
from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.grappler_like.in_time.chains import Chain, can_run_in_chunks
from tf_dtensor_rewrite.grappler_like.in_time.subgraph import operands_of

_MUCH_SMALLER = 4
"""An operand that is this many times smaller than another, as a padding mask is, stays outside."""


def with_collectives(
    chain: Chain,
    min_bytes: int,
    returned: Container[Value],
    users: Mapping[Value, list[Node]],
    places: Mapping[Node, int],
) -> Chain | None:
    """The chain with the gathers of its large operands and the reduce-scatters of its results."""
    operands = operands_of(chain.nodes)
    least = max(min_bytes, *(v.nbytes // _MUCH_SMALLER for v in (*operands, *chain.results)))
    added = {node for value in operands if value.nbytes >= least for node in _from_gather(value)}
    results = []
    for value in chain.results:
        path = _to_scatter(value, users) if value.nbytes >= least and value not in returned else []
        added.update(path)
        results.append(path[-1].output if path else value)
    nodes = sorted({*chain.nodes, *added}, key=places.__getitem__)
    return Chain(nodes, results, chain.repeated) if added else None


def _only_moves(node: Node) -> bool:
    """Whether an op makes one value from one other, at little cost."""
    operands = [value for value in node.inputs if value.const is None]
    is_unary = len(operands) == len(node.outputs) == 1
    return is_unary and can_run_in_chunks(node) and not is_product(node)


def _from_gather(value: Value) -> list[Node]:
    """The ops from an all-gather to a value, if they only move it."""
    path = []
    while (node := value.node) and _only_moves(node):
        path.append(node)
        if node.op in abstract.KINDS:
            return path if node.op == abstract.ALL_GATHER else []
        (value,) = (each for each in node.inputs if each.const is None)
    return []


def _to_scatter(value: Value, users: Mapping[Value, list[Node]]) -> list[Node]:
    """The ops from a value to a reduce-scatter, if they only move it and nothing else uses it."""
    path = []
    while len(users[value]) == 1 and _only_moves(node := users[value][0]):
        path.append(node)
        if node.op in abstract.KINDS:
            return path if node.op == abstract.REDUCE_SCATTER else []
        value = node.output
    return []
