"""Turns a loop whose micro-batches cross meshes into a pipeline, in which all stages work at once.

The new loop runs over the ticks of the schedule (`cost/pipelines/schedules.py`). Each task is in it
once, under a branch, so its size does not depend on the number of micro-batches. Under 1F1B:

    for i in range(m):                    for t in range(m + 1):
        h, saved = forward_A(i)               if t < m: h, saved = forward_A(t)
        dh = step_B(copy(h))        ->        if t < m: dh = step_B(copy(h))
        g += backward_A(copy(dh), saved)      if t > 0: g += backward_A(old copy(dh), old saved)

What a task hands to another is packed into an optional, which is empty if the task did not run, and
is delayed by the difference of their offsets.

TensorFlow runs several trips of a loop at once, as far as their operands allow, so the stages do
not move in step. What keeps a stage's own tasks in order, and so bounds its memory and gives its
collectives one order, is a token: each task's predicate waits for the token of the task before.
Each transfer has a token of its own, so that a stage goes on while its results travel. But a
process with a single thread would not start a transfer before its tasks have run out, so there the
stage waits for it.
"""

import collections
import dataclasses
from collections.abc import Hashable, Sequence

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.cost.pipelines.schedules import Pipeline
from tf_dtensor_rewrite.cost.pipelines.tasks import Task, is_pipeline, is_transfer
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.grappler_like.lower.delays import Parcel, Trips, parcels
from tf_dtensor_rewrite.grappler_like.lower.order_collectives import TRIPS_OVERLAP
from tf_dtensor_rewrite.grappler_like.lower.span_processes import all_hosts, is_shared
from tf_dtensor_rewrite.layouts import Layout, Mesh
from tf_dtensor_rewrite.layouts.devices import host_of

_Mail = list[tuple[Parcel, Value]]
"""Parcels, each with the optional that holds it."""


def overlap_stages(program: Graph) -> Graph:
    b = Builder()
    for node in program.nodes:
        if is_pipeline(node):
            _Ticks(b.at(node), node, _hosts(program)).replace_loop()
        b.nodes.append(node)
    program.nodes = b.nodes
    return program


def _hosts(program: Graph) -> Mesh:
    """Where ticks are counted and predicates are made: in each process, for itself."""
    if is_shared(program):
        return all_hosts()
    return Mesh({"process": 1}, [host_of(program.meshes()[0].devices[0])])


class _Ticks:
    """Builds the loop over ticks, in place of the one over micro-batches.

    Attributes:
        carried: The present value of each parameter of the old body.
    """

    def __init__(self, outer: Builder, loop: Node, hosts: Mesh) -> None:
        self.loop, self.hosts, self.pipeline = loop, hosts, Pipeline.of(loop)
        self.trips = Trips(outer)
        self.b, old = self.trips.b, self.pipeline.tasks.body
        self.carried = {p: self.trips.carry(v, p) for p, v in zip(old.params, loop.inputs)}
        self.updates = {result: p for p, result in zip(old.params, old.results) if result.node}
        self.tokens: dict[Hashable, tuple[Value, Value]] = {}  # As a trip starts, and by now.

    def replace_loop(self) -> None:
        tasks, offsets, trips = self.pipeline.tasks, self.pipeline.offsets, self.trips
        ports, edges = list(self.carried.values()), tasks.edges
        inboxes: dict[Task, _Mail] = collections.defaultdict(list)
        for task, nodes in tasks.nodes.items():
            outgoing = [(t, p) for (s, t), v in edges.items() if s == task for p in parcels(v)]
            work = [node for node in nodes if not is_transfer(node)]
            sent = self._guard(task.mesh, task, work, inboxes[task], [p for _, p in outgoing])
            for (target, _), (parcel, optional) in zip(outgoing, sent):
                lag = offsets[target] - offsets[task]
                if target.mesh == task.mesh:
                    inboxes[target].append((parcel, trips.keep(optional, lag)))
                    continue
                copies = [n for n in tasks.nodes[target] if _is_copy_of(n, parcel)]
                arriving = parcels([node.output for node in copies])
                arrived = self._guard(parcel, task, copies, [(parcel, optional)], arriving)
                if tf_private.pool_size() == 1:
                    self._hold_up(task.mesh, self.tokens[parcel][1])
                inboxes[target] += [(each, trips.pass_on(held, lag)) for each, held in arrived]
        for port, value in (*zip(ports, self.carried.values()), *self.tokens.values()):
            trips.set_next(port, value)
        trips.replace(self.loop, self.pipeline.ticks, self.hosts)
        devices = [device for mesh in self.pipeline.stages for device in mesh.devices]
        if len(set(devices)) == len(devices):  # A device's collectives must keep one order.
            window = {TRIPS_OVERLAP: True, "parallel_iterations": len(tasks.nodes) + 1}
            self.loop.attrs = self.loop.attrs | window

    def _guard(
        self, queue: Hashable, task: Task, nodes: Sequence[Node], inbox: _Mail, made: list[Parcel]
    ) -> _Mail:
        """Adds the branch that runs some ops in the ticks of a task, in turn with their queue."""
        tasks, b = self.pipeline.tasks, self.b
        if queue not in self.tokens:
            self.tokens[queue] = (self.trips.carry_constant(True, self.hosts),) * 2
        first, token = self.tokens[queue]
        read = dict.fromkeys(value for node in nodes for value in node.inputs if not value.node)
        given = {v: self._index(task, task.mesh) if v in tasks.counters else None for v in read}
        totals = [value for node in nodes for value in node.outputs if value in self.updates]
        given |= dict.fromkeys(self.updates[total] for total in totals)
        operands = [token, *(index or self.carried[param] for param, index in given.items())]
        operands += [optional for _, optional in inbox]

        runs, skips = (Graph([_param(v) for v in operands], name=n) for n in ("task", "idle"))
        inner = Builder(runs.nodes).at(self.loop)
        known = dict(zip(given, runs.params[1:]))
        for (parcel, _), optional in zip(inbox, runs.params[1 + len(given) :]):
            known.update(zip(parcel.values, parcel.unpack(inner, optional)))
        _copy_ops(inner, nodes, known)
        results = [known[total] for total in totals]
        results += [parcel.pack(inner, [known[v] for v in parcel.values]) for parcel in made]
        runs.results = [self._after(inner, runs.params[0], [v.node for v in results]), *results]
        unchanged = dict(zip(given, skips.params[1:]))
        skips.results = [skips.params[0], *(unchanged[self.updates[total]] for total in totals)]
        skips.results += [parcel.none(Builder(skips.nodes).at(self.loop)) for parcel in made]

        is_due = b.GreaterEqual(self._index(task, self.hosts), 0)
        predicate = _replicated(b.LogicalAnd(is_due, token), self.hosts)
        outputs = [_param(value) for value in runs.results]
        branch = b.add("If", [predicate, *operands], {"Tcond": tf.bool}, outputs, (runs, skips))
        self.tokens[queue] = first, self._after(b, outputs[0], [branch])
        self.carried.update(zip((self.updates[total] for total in totals), outputs[1:]))
        return list(zip(made, outputs[1 + len(totals) :]))

    def _hold_up(self, queue: Hashable, until: Value) -> None:
        first, token = self.tokens[queue]
        self.tokens[queue] = first, self._after(self.b, token, [until.node])

    def _index(self, task: Task, mesh: Mesh) -> Value:
        """The micro-batch that a task takes in this tick, or -1."""
        tick = self.trips.count(mesh)
        return _replicated(self.b.GatherV2(self.pipeline.microbatches(task), tick, 0), mesh)

    def _after(self, b: Builder, token: Value, nodes: Sequence[Node | None]) -> Value:
        b.mesh = self.hosts
        waiting = b.add("Identity", [token], {"T": token.dtype}, [_param(token)])
        waiting.controls = tuple(dict.fromkeys(filter(None, nodes)))
        return waiting.output


def _is_copy_of(node: Node, parcel: Parcel) -> bool:
    return is_transfer(node) and node.inputs[0] in parcel.values


def _copy_ops(b: Builder, nodes: Sequence[Node], known: dict[Value, Value]) -> None:
    """Copies ops, with their constants and the waits among them. Tokens keep the other waits."""
    copies: dict[Node, Node] = {}
    for node in nodes:
        for value in node.inputs:
            if value not in known and value.node:
                known[value] = b.at(value.node).const(value.const, value.dtype)
        copies[node] = dataclasses.replace(
            node,
            inputs=[known[value] for value in node.inputs],
            outputs=[dataclasses.replace(value) for value in node.outputs],
            controls=tuple(copies[control] for control in node.controls if control in copies),
        )
        b.nodes.append(copies[node])
        known.update(zip(node.outputs, copies[node].outputs))


def _param(value: Value) -> Value:
    return dataclasses.replace(value.like(), layout=value.layout)


def _replicated(value: Value, mesh: Mesh) -> Value:
    value.layout = Layout.replicated(mesh, 0)
    return value
