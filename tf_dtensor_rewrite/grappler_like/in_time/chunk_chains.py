"""Runs each chain of large intermediates in chunks, so that none of them is ever whole.

    p = Softmax(MatMul(q, k)); o = MatMul(p, v)
    ->  for i in range(16): o[i] = MatMul(Softmax(MatMul(q[i], k)), v)

Any dimension of the chain's largest value may be split. Each has a price: what lacks the factor,
as k and v do here, is read again for every chunk, or accumulated. So the factor that leaves the
least unsplit goes first, and only until a chunk is about the size of that. If the chunks are still
too large, the loop's body is split again. Attention is thus split by example, by head and by row.
"""

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Sequence

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Origin, Value
from tf_dtensor_rewrite.graph.effects import effect_edges
from tf_dtensor_rewrite.graph.ops import RECOMPUTED
from tf_dtensor_rewrite.graph.outline import in_order, structure
from tf_dtensor_rewrite.grappler_like.in_time.chain_collectives import with_collectives
from tf_dtensor_rewrite.grappler_like.in_time.chains import Chain, find_chains
from tf_dtensor_rewrite.grappler_like.in_time.factor import Factor, follow_factor
from tf_dtensor_rewrite.grappler_like.in_time.loop import place_loop, run_chunks
from tf_dtensor_rewrite.grappler_like.in_time.masks import mark_masks, skip_masked, unmark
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
    after_effects, loops = effect_edges(graph.nodes), _Loops(chunking)
    inserted: dict[Node, list[Node]] = collections.defaultdict(list)
    replaced: dict[Value, Value] = {}
    for chain in chains:
        wider = with_collectives(chain, chunking.chunk_bytes, graph.results, users, places)
        for each in filter(None, [wider, chain]):
            if made := loops.add(b := Builder(), each, splits_collectives=each is wider):
                replaced.update(zip(each.results, made))
                makers = (value.node for value in each.results if value.node)
                inserted[min(makers, key=places.__getitem__)] += b.nodes
                break
    graph.nodes = [each for node in graph.nodes for each in (*inserted.get(node, ()), node)]
    for node in graph.nodes:
        node.inputs = [replaced.get(value, value) for value in node.inputs]
    graph.results = [replaced.get(value, value) for value in graph.results]
    graph.nodes = in_order(graph.nodes, after_effects)
    return prune(graph)


class _Loops:
    """Writes chains as loops. The equal chains of repeated layers are split only once."""

    def __init__(self, chunking: Chunking) -> None:
        self._chunking = chunking
        self._known: dict[Hashable, tuple[list[Origin], Graph | None]] = {}

    def add(self, b: Builder, chain: Chain, *, splits_collectives: bool) -> list[Value] | None:
        """Adds the loops, and returns what replaces the results. None if no factor splits."""
        operands = operands_of(chain.nodes)
        copy = extract(chain.nodes, operands, chain.results, marked=chain.repeated)
        key = (chain.nodes[0].mesh, structure(copy.params, copy.nodes, copy.results))
        origins = [node.origin for node in copy.nodes]
        if key not in self._known:
            self._known[key] = origins, self._build(copy, splits_collectives)
        first_origins, chunked = self._known[key]
        if chunked is None:
            return None
        made, own = call(b, chunked, operands), dict(zip(first_origins, origins))
        for node in Graph(nodes=b.nodes).walk():
            node.origin = own.get(node.origin, node.origin)
        # A loop's outputs keep the layouts of its carries, which say how many copies each has.
        b.at(chain.nodes[-1])
        made = [b.Identity(new) if new.layout else new for new in made]
        for new, old in zip(made, chain.results):
            new.layout = old.layout
        return made

    def _build(self, chain: Graph, splits_collectives: bool) -> Graph | None:
        if (chunked := _in_chunks(chain, self._chunking, splits_collectives)) is None:
            return None
        for node in chunked.walk():
            if node.op == "While":
                place_loop(node)
        for node in chunked.nodes:  # These are small, so XLA may merge them with the first ones.
            node.attrs = {name: value for name, value in node.attrs.items() if name != RECOMPUTED}
        return prune(unmark(chunked))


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
    if not graph.nodes:
        return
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
