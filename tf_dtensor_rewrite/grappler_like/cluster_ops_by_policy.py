"""Outlines the clusters of ops that a policy proposes into functions.

    oplist=AddV2,Sub:   s = AddV2(a, b); y = Sub(s, c)      ->      y = PartitionedCall(a, b, c)

A policy looks at one function body and proposes lists of its nodes. A proposal is taken unless it
spans devices or meshes, has an effect after its first op, shares an op with one already taken, or
would make a cycle.
"""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import UnsupportedError, suggestion
from tf_dtensor_rewrite.graph import Graph, Node
from tf_dtensor_rewrite.graph.ops import effect, op_def
from tf_dtensor_rewrite.graph.outline import outline
from tf_dtensor_rewrite.grappler_like.cluster.levels import communicates, find_clusters

Policy = Callable[[Graph], Iterable[Sequence[Node]]]

# Ops that mean something only in the graph where they stand: feeds, and TF1's control flow.
_ROOTED = frozenset(
    """Placeholder PlaceholderV2 PlaceholderWithDefault _Arg _Retval Switch Merge Enter Exit
    NextIteration LoopCond ControlTrigger""".split()
)


def cluster_ops_by_policy(graph: Graph, config: Config) -> Graph:
    """Applies `config.oplist` and `config.cluster_policy` to the graph and to each region."""
    policies = [chains_of(config.oplist)] if config.oplist else []
    policies += [config.cluster_policy] if config.cluster_policy else []
    return _cluster(graph, policies, config.compile_clusters) if policies else graph


def chains_of(oplist: Sequence[str]) -> Policy:
    """The policy that finds these op types in order, each used once and only by the next."""
    for op in oplist:
        if tf_private.registered_op(op) is None:
            hint = suggestion(op, dir(tf.raw_ops))
            raise UnsupportedError(f"The oplist names the unknown op type {op!r}.{hint}")

    def chains(graph: Graph) -> Iterator[list[Node]]:
        users, fetched = graph.users(), set(graph.results)
        for first in (node for node in graph.nodes if node.op == oplist[0]):
            chain = [first]
            for op in oplist[1:]:
                outputs = chain[-1].outputs
                uses = [user for value in outputs for user in users[value]]
                if len(uses) != 1 or uses[0].op != op or not fetched.isdisjoint(outputs):
                    break
                chain += uses
            else:
                yield chain

    return chains


def by_mesh(graph: Graph) -> Iterable[list[Node]]:
    """The policy that gathers the ops of each mesh, as far as copies and effects allow."""
    movable = [node for node in graph.nodes if node.mesh and _is_movable(node) and not effect(node)]
    return find_clusters(graph.nodes, {node: (node.mesh, node.device) for node in movable})


def _cluster(graph: Graph, policies: Sequence[Policy], compiled: bool) -> Graph:
    for node in graph.nodes:
        for region in node.regions:
            _cluster(region, policies, compiled)
    proposals = [proposal for policy in policies for proposal in policy(graph)]
    clusters = _Selection(graph).choose(proposals)
    return outline(graph, clusters, compiled=compiled) if clusters else graph


class _Selection:
    """Takes proposals one by one, each as long as it is sound beside those already taken."""

    def __init__(self, graph: Graph) -> None:
        self.place = {node: index for index, node in enumerate(graph.nodes)}
        self.taken: dict[Node, list[Node]] = {}
        self.successors: dict[Node, list[Node]] = collections.defaultdict(list)
        for node in graph.nodes:
            for need in node.needs:
                self.successors[need].append(node)

    def choose(self, proposals: Iterable[Sequence[Node]]) -> list[list[Node]]:
        chosen = []
        ordered = filter(None, map(self.in_order, proposals))
        for cluster in sorted(ordered, key=lambda nodes: self.place[nodes[-1]]):
            is_free = not any(node in self.taken for node in cluster)
            if is_free and _is_sound(cluster) and not self.is_reentered(cluster):
                self.taken.update(dict.fromkeys(cluster, cluster))
                chosen.append(cluster)
        return chosen

    def in_order(self, proposal: Sequence[Node]) -> list[Node]:
        if not isinstance(proposal, Iterable) or not all(n in self.place for n in proposal):
            raise ValueError(
                f"The cluster policy proposed {proposal!r}. It must yield lists of nodes from "
                "the `nodes` of the graph that it is given."
            )
        return sorted(set(proposal), key=self.place.__getitem__)

    def is_reentered(self, cluster: list[Node]) -> bool:
        """Whether a path leaves the cluster and comes back, if need be through other clusters."""
        members, end = set(cluster), self.place[cluster[-1]]
        stack = [after for n in cluster for after in self.successors[n] if after not in members]
        seen: set[Node] = set()
        while stack:
            node = stack.pop()
            if node in members:
                return True
            # Every cluster taken so far ends before this one, so nothing past its end leads back.
            if node not in seen and self.place[node] < end:
                group = self.taken.get(node, [node])
                seen.update(group)
                stack += [after for member in group for after in self.successors[member]]
        return False


def _is_sound(cluster: list[Node]) -> bool:
    one_place = len({(node.mesh, tf.DeviceSpec.from_string(node.device)) for node in cluster}) == 1
    return one_place and all(map(_is_movable, cluster)) and not any(map(effect, cluster[1:]))


def _is_movable(node: Node) -> bool:
    """A call waits for all its operands, and a collective inside it must not have to."""
    signature = op_def(node.op)
    has_refs = any(arg.is_ref for arg in (*signature.input_arg, *signature.output_arg))
    return not (has_refs or communicates(node) or node.op in _ROOTED)
