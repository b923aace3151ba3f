"""Keeps apart the effects of outputs that are fetched separately.

    outputs = [loss, ^train]      ->      `train` waits for the update, and `loss` does not

A function runs all of its effects in every call, so most passes drop control edges and keep only
the order of the node list. A GraphDef is different: a fetch runs only the ops that it needs. This
module notes which outputs need each op before the passes, and restores just that afterwards.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence

from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Graph, Node, Origin, Value
from tf_dtensor_rewrite.graph.effects import effect_edges
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.grappler_like.cluster_ops_by_policy import Policy
from tf_dtensor_rewrite.grappler_like.lower.order_effects import (
    order_effects,
    order_regions,
)

Outputs = frozenset[str]


class Fetches:
    """The outputs of one graph, followed through its passes.

    Attributes:
        names: The present name of each result, and then of each op (`^train`).
        are_alike: Whether every output needs every effect, as in a function.
    """

    def __init__(self, graph: Graph, outputs: Sequence[str]) -> None:
        self._actions = [name for name in outputs if name[0] == "^"]
        tensors = [name for name in outputs if name[0] != "^"]
        self.names = tensors + self._actions
        self._result_owners = [Outputs([name]) for name in tensors]
        self._owners: dict[Origin, Outputs] = {}  # By origin, which passes hand on to new nodes.
        self._original: dict[Origin, Outputs] = {}  # The same at the start, for effects only.
        for node, owners in self._needed_by(graph).items():
            for part in Graph(nodes=[node]).walk():
                self._owners[part.origin] = owners
                if effect(part) >= Effect.WRITE and not part.regions:
                    self._original[part.origin] = owners
        self.are_alike = all(owners == set(outputs) for owners in self._original.values() if owners)

    def lowered(self, results: Sequence[Value], graph: Graph) -> None:
        """Notes that the results have been replaced by their blocks, which keep their origins."""
        owners: dict[Origin | None, Outputs] = collections.defaultdict(Outputs)
        for value, names in zip(results, self._result_owners):
            owners[_origin(value)] |= names
        every = Outputs().union(*self._result_owners)
        self._result_owners = [owners.get(_origin(block), every) for block in graph.results]
        self.names = [f"output_{i}" for i in range(len(graph.results))] + self._actions

    def order_effects(self, graph: Graph) -> Graph:
        """As the pass, but an op waits only for ops that run in every fetch that runs it."""
        if self.are_alike:
            return order_effects(graph)
        for node in graph.nodes:
            order_regions(node)
        owners = {n: own for n, own in self._needed_by(graph).items() if effect(n) >= Effect.READ}
        nodes = [node for node in graph.nodes if node in owners]
        for own, wider in itertools.product(dict.fromkeys(owners.values()), repeat=2):
            if own <= wider:
                edges = effect_edges([node for node in nodes if owners[node] in (own, wider)])
                for node in (node for node in edges if owners[node] == own):
                    node.controls = tuple(dict.fromkeys([*node.controls, *edges[node]]))
        graph.targets = [node for node in nodes if effect(node) > Effect.READ]
        return graph

    def cluster_policy(self, policy: Policy | None, top: Graph) -> Policy | None:
        """The user's policy, with each cluster cut into parts that the same outputs need."""
        if policy is None or self.are_alike:
            return policy

        def within_outputs(graph: Graph) -> Iterator[Sequence[Node]]:
            owners = self._needed_by(graph) if graph is top else {}
            for proposal in policy(graph):
                parts = collections.defaultdict(list)
                for node in proposal:
                    parts[owners.get(node)].append(node)
                yield from parts.values()

        return within_outputs

    def waits(self, graph: Graph) -> dict[str, list[Node]]:
        """For each output, the nodes that a fetch of it must run but would not yet."""
        owners, named = self._needed_by(graph), {node.name: node for node in graph.nodes}
        effects = [node for node in graph.nodes if effect(node) > Effect.READ]
        roots = [value.node for value in graph.results] + [named.get(a[1:]) for a in self._actions]
        originals = self._result_owners + [Outputs([name]) for name in self._actions]
        waits = {}
        for name, root, original in zip(self.names, roots, originals, strict=True):
            reached, missing = _with_ancestors([root] if root else [], set()), []
            for node in reversed(effects):
                if node not in reached and original & owners[node]:
                    missing.append(node)
                    _with_ancestors([node], reached)
            self._check_no_new_effect(name, original, reached)
            waits[name] = [root, *missing] if missing and root and name[0] == "^" else missing
        return waits

    def _check_no_new_effect(self, name: str, original: Outputs, reached: Iterable[Node]) -> None:
        for node in Graph(nodes=list(reached)).walk():
            is_effect = node.origin in self._original and effect(node) >= Effect.WRITE
            if is_effect and not original & self._original[node.origin]:
                raise UnsupportedError(
                    f"After these passes, fetching {name!r} would also run {node.origin}. Rewrite "
                    "the graph once for each set of outputs that you fetch together."
                )

    def _needed_by(self, graph: Graph) -> dict[Node, Outputs]:
        """The outputs that need each node: through its users, or for its effect."""
        owners = dict.fromkeys(graph.nodes, Outputs())
        for value, names in zip(graph.results, self._result_owners):
            if value.node:
                owners[value.node] |= names
        for node in graph.nodes:
            owners[node] |= {f"^{node.name}"} & set(self._actions)
        # The second sweep gives all the devices' parts of a collective the owners of any of them.
        for _ in range(2):
            for node in reversed(graph.nodes):
                if effect(node) > Effect.READ:
                    owners[node] |= self._owners.get(node.origin, Outputs())
                if effect(node) == Effect.MEET:
                    self._owners[node.origin] = owners[node]
                for need in node.needs:
                    owners[need] |= owners[node]
        return owners


def _origin(value: Value) -> Origin | None:
    return value.node.origin if value.node else None


def _with_ancestors(nodes: list[Node], found: set[Node]) -> set[Node]:
    """Adds to `found` the nodes, and all that they need."""
    stack = list(nodes)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += node.needs
    return found
