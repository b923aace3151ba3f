"""Orders the ops of a per-device program, by list scheduling.

Ops keep the order in which the user wrote them, with four exceptions:

1. A reduction runs as soon as its operand is made, with the casts and pads that lead up to it.
2. An op that frees at least as many bytes as it makes runs as soon as it can.
3. A small collective waits until its result is needed, and then takes along those of its kind that
   are ready, as one bucket. A bucket of reductions also goes as soon as it is full.
4. A large weight is gathered while the layer before it computes, and no earlier.

For example, this is the backward pass of an FSDP step. The two columns are separate lists.

    As written                        As scheduled
    w3 = AllGather(v3)                w3 = AllGather(v3)
    dy2 = MatMul(dy3, w3)             w2 = AllGather(v2), once dy3 is made
    g3 = MatMul(h3, dy3)              dy2 = MatMul(dy3, w3)
    w2 = AllGather(v2)                g3 = MatMul(h3, dy3)
    dy1 = MatMul(dy2, w2)             r3 = ReduceScatter(g3)
    g2 = MatMul(h2, dy2)              w1 = AllGather(v1), once dy2 is made
    ...                               dy1 = MatMul(dy2, w2)
    r3 = ReduceScatter(g3)            g2 = MatMul(h2, dy2)
    r2 = ReduceScatter(g2)            r2 = ReduceScatter(g2)

As written, every whole gradient is held until the end. As scheduled, each is freed at once, and
every collective has a product to overlap with.
"""

import collections
import dataclasses
from collections.abc import Iterable

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.graph import Builder, Node
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.grappler_like.expand.spmd_program import SpmdProgram
from tf_dtensor_rewrite.grappler_like.schedule import buckets
from tf_dtensor_rewrite.grappler_like.schedule.dependencies import Dependencies
from tf_dtensor_rewrite.grappler_like.schedule.live_buffers import LiveBuffers
from tf_dtensor_rewrite.grappler_like.schedule.weights import Weights
from tf_dtensor_rewrite.layouts import Mesh


@dataclasses.dataclass
class _Progress:
    """How far the gathers of weights have come on one mesh.

    Attributes:
        uses: The place of each op that has yet to use a gathered weight, with that gather.
        in_buckets_in_use: The gathers of each bucket from which a weight has been used.
        activation: What the next gather will wait for.
    """

    uses: collections.deque[tuple[int, Node]] = dataclasses.field(default_factory=collections.deque)
    in_buckets_in_use: set[Node] = dataclasses.field(default_factory=set)
    activation: Node | None = None


class OpOrder:
    """Orders one flat list of ops.

    Attributes:
        nodes: The ops in their new order, with each bucket in place of its members.
        buckets: For each collective that is a bucket, the ones that it replaces.
        gathers: The gathers of weights that wait for an activation, by a control edge.
    """

    def __init__(self, program: SpmdProgram, shares_memory: bool) -> None:
        self.nodes: list[Node] = []
        self.buckets: dict[Node, list[Node]] = {}
        self.gathers: set[Node] = set()
        self._weights = Weights.of(program.graph)
        self._prefetches = not shares_memory  # Without a wire there is nothing to overlap.
        self.dependencies = Dependencies(program, self._weights, self._prefetches)
        self._buffers = LiveBuffers(program.graph)
        gathers = set(self._weights.gather_of.values())
        self._queues = buckets.bucket_queues(program.collectives, gathers, shares_memory)
        self._meshes: dict[Mesh | None, _Progress] = collections.defaultdict(_Progress)
        for place, node in enumerate(program.graph.nodes if gathers else ()):
            self._meshes[node.mesh].uses += [(place, each) for each in self._gathers_for(node)]
        self._bucket_of: dict[Node, Node] = {}
        self._order(program.graph.nodes)

    def _order(self, nodes: list[Node]) -> None:
        placed, gather_of = self.dependencies.placed, self._weights.gather_of
        self._run_early(n for n in nodes if n in self.dependencies.urgent or n in self._queues)
        for node in nodes:
            if node not in placed and node not in self._queues and node not in gather_of:
                self._gather_weights_for(node)
                self._require(node)
        for node in nodes:  # Collectives that only the graph's results need.
            self._require(node)

    def _require(self, wanted: Node) -> None:
        """Places an op now, after whatever it still needs."""
        dependencies, stack = self.dependencies, [wanted]
        while stack:
            if (node := stack[-1]) in dependencies.placed:
                stack.pop()
            elif missing := dependencies.unplaced_needs(node):
                stack += reversed(missing)
            else:
                self._run_early(self._place(self._with_bucket(node)))

    def _place(self, together: list[Node]) -> list[Node]:
        """Appends an op, or a bucket of them. Returns the ops that this may let run early."""
        for node in together:
            for constant in self.dependencies.unplaced_constants(node):
                self.nodes.append(constant)
                self.dependencies.mark_placed(constant)
        new = together[0]
        if len(together) > 1:
            new = buckets.merge(Builder(self.nodes), together)
            self.buckets[new] = together
            self._bucket_of |= dict.fromkeys(together, new)
        else:
            self.nodes.append(new)
        awaited = [control for node in together for control in node.controls]
        if self._weights.is_gather(together[0]):
            self.gathers.add(new)
            if activation := self._meshes[new.mesh].activation:
                awaited.append(activation)
        new.controls = tuple(dict.fromkeys(self._bucket_of.get(node, node) for node in awaited))
        unblocked = []
        for node in together:
            unblocked += self.dependencies.mark_placed(node) + self._buffers.release(node)
        return unblocked

    def _run_early(self, candidates: Iterable[Node]) -> None:
        """Places those that are ready and worth running early, and then what they unblock."""
        stack = list(candidates)[::-1]
        while stack:
            node = stack.pop()
            if not self.dependencies.is_ready(node):
                continue
            if queue := self._queues.get(node):
                queue.add(node, self.dependencies.places[node])
                if queue.is_full and node.op in (abstract.ALL_REDUCE, abstract.REDUCE_SCATTER):
                    stack += reversed(self._place(queue.take_with(node)))
            elif self._is_worth_running_early(node):
                stack += reversed(self._place([node]))

    def _is_worth_running_early(self, node: Node) -> bool:
        if node in self._weights.gather_of:  # What follows a gather goes with it.
            return not self._weights.is_gather(node)
        if self._gathers_for(node):
            return False  # Placing it in the order of the program is what starts the next prefetch.
        if node in self.dependencies.urgent:
            return True
        is_movable = not (node.regions or node.once) and effect(node) == Effect.NONE
        return is_movable and self._buffers.growth(node, self.dependencies.placed) <= 0

    def _with_bucket(self, node: Node) -> list[Node]:
        """A ready op, and if it is a small collective, the others that go in its bucket."""
        if (queue := self._queues.get(node)) is None:
            return [node]
        queue.add(node, self.dependencies.places[node])
        return queue.take_with(node)

    def _gathers_for(self, node: Node) -> list[Node]:
        """The gathers of the weights that an op uses, unless it only follows such a gather."""
        gather_of = self._weights.gather_of
        needs = () if node in gather_of else self.dependencies.needs[node]
        return [gather_of[need] for need in needs if need in gather_of]

    def _gather_weights_for(self, user: Node) -> None:
        """Starts the gathers that an op needs, and prefetches the next one."""
        gather_of, progress = self._weights.gather_of, self._meshes[user.mesh]
        if not (needed := self._gathers_for(user)):
            return
        for need in self.dependencies.needs[user]:
            if need not in gather_of:
                self._require(need)
        progress.activation = self._weights.activation_for(user) or progress.activation
        for gather in needed:
            self._require(gather)
        if self._prefetches and (upcoming := self._next_gather(progress, user, needed)):
            self._run_early(self._place(self._with_bucket(upcoming)))

    def _next_gather(self, progress: _Progress, user: Node, needed: list[Node]) -> Node | None:
        """The gather of the weight that is used next, unless that is there already.

        The rest of a bucket that is in use does not count, so the next bucket overlaps with it all.
        """
        place = self.dependencies.places[user]
        while progress.uses and progress.uses[0][0] <= place:
            progress.uses.popleft()
        for gather in needed:
            if gather in self._bucket_of and gather not in progress.in_buckets_in_use:
                progress.in_buckets_in_use.update(self.buckets[self._bucket_of[gather]])
        for _, gather in progress.uses:
            if gather not in needed and gather not in progress.in_buckets_in_use:
                return gather if self.dependencies.is_ready(gather) else None
        return None
