"""Runs each chain of large intermediates in chunks, so that none of them is ever whole.

    p = Softmax(MatMul(q, k)); o = MatMul(p, v)
    ->  for i in range(16): o[i] = MatMul(Softmax(MatMul(q[i], k)), v)

Any dimension of the chain's largest value may be split. Each has a price: what lacks the factor,
as k and v do here, is read again for every chunk, or accumulated. So the factor that leaves the
least unsplit goes first, and only until a chunk is about the size of that. If the chunks are still
too large, the loop's body is split again. Attention is thus split by example, by head and by row.

If the chain's operands come from all-gathers, as keys and values do on a sharded sequence, the
outermost loop takes these in, along with the reduce-scatters of their gradients.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.cost.flops import is_product
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.effects import effect_edges
from tf_dtensor_rewrite.graph.ops import effect
from tf_dtensor_rewrite.graph.outline import in_order
from tf_dtensor_rewrite.grappler_like.in_time.chains import Chain, find_chains
from tf_dtensor_rewrite.grappler_like.in_time.factor import Factor, follow_factor, rule_in_time
from tf_dtensor_rewrite.grappler_like.in_time.loop import place_loop, run_chunks
from tf_dtensor_rewrite.grappler_like.in_time.masks import mark_masks, skip_masked
from tf_dtensor_rewrite.grappler_like.in_time.split import Split, split
from tf_dtensor_rewrite.grappler_like.in_time.subgraph import (
    ancestors,
    call,
    descendants,
    extract,
    operands_of,
)
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune

_FEWEST_CHUNKS = 4
"""A chain that would make fewer chunks than this is left as it is."""


@dataclasses.dataclass(frozen=True)
class Chunking:
    """How eagerly chains are split.

    Attributes:
        chunk_bytes: The size to which the largest value of a chain is cut, if its operands allow.
        ratio: By how much a chain's intermediates must exceed its operands and results.
        rereads: How many times as large as a chunk a value may be that every chunk reads whole.
    """

    chunk_bytes: int
    ratio: float = 4
    rereads: int = 1


def chunk_chains(graph: Graph, chunking: Chunking) -> Graph:
    """Rewrites a per-device program and its regions, in place."""
    for node in graph.nodes:
        for region in node.regions:
            chunk_chains(region, chunking)
    chains = find_chains(graph, chunking.ratio, _FEWEST_CHUNKS * chunking.chunk_bytes)
    if not chains:
        return graph
    users, places = graph.users(), {node: place for place, node in enumerate(graph.nodes)}
    after_effects = effect_edges(graph.nodes)
    # Every chain is copied before any is replaced, since they share ops.
    attempts = [_attempt(chain, users, places, graph, chunking) for chain in chains]
    inserted: dict[Node, list[Node]] = {}
    replaced: dict[Value, Value] = {}
    for chunked, operands, results in filter(None, attempts):
        b = Builder()
        made = call(b, chunked, operands)
        for old, new in zip(results, made):
            replaced[old], new.layout = new, old.layout
        first = min((value.node for value in results if value.node), key=places.__getitem__)
        inserted.setdefault(first, []).extend(b.nodes)
    graph.nodes = [each for node in graph.nodes for each in (*inserted.get(node, ()), node)]
    for node in graph.nodes:
        node.inputs = [replaced.get(value, value) for value in node.inputs]
    graph.results = [replaced.get(value, value) for value in graph.results]
    graph.nodes = in_order(graph.nodes, after_effects)
    return prune(graph)


def _attempt(
    chain: Chain,
    users: Mapping[Value, list[Node]],
    places: Mapping[Node, int],
    graph: Graph,
    chunking: Chunking,
) -> tuple[Graph, list[Value], list[Value]] | None:
    """The chain in chunks, with the values that it reads and replaces. None if no factor splits."""
    ends = [*operands_of(chain.nodes), *chain.results]
    least = max(chunking.chunk_bytes, max(value.nbytes for value in ends) // _FEWEST_CHUNKS)
    gathers = [_from_gather(value) for value in operands_of(chain.nodes) if value.nbytes >= least]
    large = [value for value in chain.results if value.nbytes >= least]
    scatters = {value: _to_scatter(value, users) for value in large if value not in graph.results}
    moves = [node for path in (*gathers, *scatters.values()) for node in path]
    variants = [(chain.nodes, chain.results, False)]
    if moves:
        nodes = sorted({*chain.nodes, *moves}, key=places.__getitem__)
        results = [path[-1].output if (path := scatters.get(v)) else v for v in chain.results]
        variants.insert(0, (nodes, results, True))
    for nodes, results, splits_collectives in variants:
        operands = operands_of(nodes)
        copy = extract(nodes, operands, results, marked=chain.repeated)
        if chunked := _in_chunks(copy, chunking, splits_collectives):
            for node in chunked.walk():
                if node.op == "While":
                    place_loop(node)
            return prune(chunked), operands, results
    return None


def _only_moves(node: Node) -> bool:
    """Whether an op makes one value from one other, at little cost."""
    operands = [value for value in node.inputs if value.const is None]
    is_plain = len(operands) == len(node.outputs) == 1 and not node.once and not effect(node)
    return is_plain and not is_product(node) and rule_in_time(node) is not None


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


def _in_chunks(graph: Graph, chunking: Chunking, splits_collectives: bool = False) -> Graph | None:
    """The same function as nested loops. None if it is small enough, or no factor splits.

    Args:
        splits_collectives: Whether the outermost loop must split every collective.
    """
    required = [node for node in graph.nodes if splits_collectives and node.op in abstract.KINDS]
    graph = graph if required else mark_masks(graph)
    if (found := next(_splits(graph, chunking, required), None)) is None:
        return None
    result = Graph([value.like() for value in graph.params])
    b = Builder(result.nodes).at(_largest(graph).node or graph.nodes[-1])
    chunk, operands = _hoist(b, found.chunk, result.params, chunking)
    chunk = _in_chunks(chunk, chunking) or skip_masked(chunk)
    combined = run_chunks(b, dataclasses.replace(found, chunk=chunk), operands)
    result.results = call(b, found.after, [*result.params, *combined])
    return result


def _largest(graph: Graph) -> Value:
    """The last of the largest values that a graph makes."""
    made = [value for node in reversed(graph.nodes) for value in node.outputs]
    return max(made, key=lambda value: value.size)


def _splits(graph: Graph, chunking: Chunking, required: Sequence[Node]) -> Iterator[Split]:
    """The ways to split a graph along a dimension of its largest value, from the cheapest."""
    largest = _largest(graph)
    nbytes = max(value.nbytes for node in graph.nodes for value in node.outputs)
    too_large = max(largest.size, *(2 * value.size for value in graph.results))
    options = []
    for dim in range(largest.rank):
        factor = follow_factor(graph, {largest: dim})
        if factor.ports and all(node in factor.ports for node in required):
            ports = [port for each in factor.ports.values() for port in each]
            unsplit = max((value.size for value, place in ports if place is None), default=1)
            wanted = -(-nbytes // chunking.chunk_bytes)
            if not required:  # Otherwise the point is to hold few of the gathered values.
                wanted = min(wanted, chunking.rereads * largest.size // unsplit)
            options.append((unsplit, dim, factor, _even_count(factor, wanted)))
    for _, _, factor, count in sorted(options, key=lambda option: option[:2]):
        if count > 1 and (found := split(graph, factor, count)):
            combined = found.after.params[len(graph.params) :]
            made = [value for node in found.after.nodes for value in node.outputs]
            if all(value.size < too_large for value in (*combined, *made)):
                yield found


def _even_count(factor: Factor, wanted: int) -> int:
    """A count near the one wanted that needs no padding, or failing that, as little as can be."""
    size = factor.size
    if (wanted := min(wanted, size)) < 2:
        return 1
    divisors = [count for count in range(2, 2 * wanted) if size % count == 0]
    if near := [count for count in divisors if 2 * count > wanted]:
        return min(near, key=lambda count: abs(count - wanted))
    if len(factor.sizes) > 1:  # A factor that is merged with another cannot be padded alone.
        return max(divisors, default=size)
    return -(-size // -(-size // wanted))


def _hoist(
    b: Builder, chunk: Graph, operands: Sequence[Value], chunking: Chunking
) -> tuple[Graph, list[Value]]:
    """Runs the ops that are the same for every chunk now. Returns the rest, with its operands.

    Those that make something far larger than their sources stay, to be split by an inner loop.
    """
    index, *params = chunk.params
    gathered = [node.output for node in chunk.nodes if node.op in abstract.KINDS]
    limit = max(chunking.chunk_bytes, *(2 * value.nbytes for value in (*params, *gathered)))
    large = [value for node in chunk.nodes for value in node.outputs if value.nbytes > limit]
    staying = {*descendants(chunk.nodes, [index, *large]), *(value.node for value in large)}
    inside = [node for node in chunk.nodes if node in staying]
    taken = [value for value in operands_of(inside, chunk.results) if value is not index]
    before = extract(ancestors(chunk.nodes, taken), params, taken)
    return extract(inside, [index, *taken], chunk.results), call(b, before, operands)
