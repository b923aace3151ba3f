"""Makes each computation one function for all replicas, and puts a `strategy.run` around it.

    y = Call[f](x)  ->  y0, y1 = TPUReplicatedOutput(f(TPUReplicatedInput(x0, x1)))

What is left for the host is unrolled over the devices like any other program. Meanwhile a
computation is an attribute of its call, not a region, so that no pass for the host looks into it.
"""

import dataclasses
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.collectives import abstract, xla, xla_exchange
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.importer import import_graph
from tf_dtensor_rewrite.graph.ir import CALLS
from tf_dtensor_rewrite.graph.ops import BLOCK_INDEX, EXCHANGE
from tf_dtensor_rewrite.graph.outline import replace_nodes
from tf_dtensor_rewrite.grappler_like.cluster_ops_by_policy import cluster_ops_by_policy
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.layouts import Mesh
from tf_dtensor_rewrite.layouts.replicas import strategy_of
from tf_dtensor_rewrite.targets.tpu import philox
from tf_dtensor_rewrite.targets.tpu.barriers import add_barriers

_COMPUTATION, _CALL = "_tpu_computation", "StatefulPartitionedCall"


@dataclasses.dataclass(frozen=True, eq=False)
class _Computation:
    """A function that every replica of a mesh runs."""

    function: Graph
    mesh: Mesh


def lower_computations(program: Graph, config: Config) -> Graph:
    """Lowers the function of each computation, and makes it an attribute of its call."""
    for node in program.nodes:
        if node.op in CALLS and node.mesh and node.mesh.device_type == "TPU":
            function = cluster_ops_by_policy(replica_function(node.regions[0]), config)
            node.op, node.regions = _CALL, ()
            node.attrs = {
                _COMPUTATION: _Computation(function, node.mesh),
                "Tout": tuple(value.dtype for value in node.outputs),
            }
        for region in node.regions:
            lower_computations(region, config)
    return program


def join_replicas(host: Graph) -> Graph:
    """Makes one call of each computation's copies, and moves all other ops off the cores."""
    copies: dict[_Computation, list[Node]] = {}
    for node in host.nodes:
        node.device = _host_device(node)
        for region in node.regions:
            join_replicas(region)
        if _COMPUTATION in node.attrs:
            copies.setdefault(node.attrs[_COMPUTATION], []).append(node)
    joined: dict[Node, Node] = {}
    for computation, own in copies.items():
        inputs = [value for copy in own for value in copy.inputs]
        outputs = [value for copy in own for value in copy.outputs]
        call = Node(_CALL, inputs, {_COMPUTATION: computation}, outputs, origin=own[0].origin)
        call.controls = tuple(control for copy in own for control in copy.controls)
        joined |= dict.fromkeys(own, call)
    replace_nodes(host, joined)
    return host


def replicate(host: Graph) -> Graph:
    """Makes the call of each computation a `strategy.run`."""
    calls = [node for node in host.walk() if _COMPUTATION in node.attrs]
    for index, call in enumerate(calls):
        computation = call.attrs[_COMPUTATION]
        run = strategy_run(computation.function, computation.mesh, f"computation_{index}")
        call.attrs, call.regions = {}, (run,)
    is_one_call = len(calls) == 1 and host.nodes == calls
    return _without_call(host) if is_one_call else host


def replica_function(computation: Graph) -> Graph:
    """A computation in ops that XLA compiles."""
    replica = prune(rewrite_nodes(add_barriers(computation.copy()), _lower))
    replica.name, replica.attrs = "replica", {}
    for node in replica.walk():
        node.device, node.mesh = "", None
        node.attrs = {name: value for name, value in node.attrs.items() if name[0] != "_"}
        for value in node.outputs:
            value.layout = None
    return replica


def _lower(b: Builder, node: Node) -> list[Value] | None:
    assert node.mesh is not None
    if node.op == BLOCK_INDEX:
        return [xla.lookup(b, node.mesh.index(tuple(node.attrs["_axes"])))]
    if node.op == EXCHANGE:
        return [xla_exchange.exchange(b, node)]
    if node.op in abstract.KINDS or node.op == abstract.ALL_SCATTER:
        return [xla.collective(b, node)]
    return philox.spell_out(b, node) if philox.can_spell_out(node) else None


def strategy_run(replica: Graph, mesh: Mesh, name: str) -> Graph:
    """Traces `strategy.run` around a function. Parameters and results go replica by replica.

    TensorFlow traces only Python, so the trace calls a stand-in with the function's signature, and
    the function then takes the stand-in's place.

    Args:
        name: Tells this computation from the program's others, as TensorFlow requires.
    """
    strategy, count = strategy_of(mesh.devices), len(replica.params)

    @tf.function(autograph=False)
    def stand_in(*operands: tf.Tensor) -> list[tf.Tensor]:
        tf.raw_ops.Assert(condition=True, data=[0])  # An effect, so that the call always runs.
        return [tf.raw_ops.FakeParam(dtype=v.dtype, shape=v.shape) for v in replica.results]

    def run(*tensors: tf.Tensor) -> Any:
        def of_replica(context: Any) -> tuple[tf.Tensor, ...]:
            start = context.replica_id_in_sync_group * count
            return tensors[start : start + count]

        operands = strategy.experimental_distribute_values_from_function(of_replica)
        options = tf.distribute.RunOptions(experimental_enable_dynamic_batch_size=False)
        results = strategy.run(stand_in, operands, options=options)
        return list(zip(*map(strategy.experimental_local_results, results)))

    run.__name__ = name
    specs = [tf.TensorSpec(() if v.is_resource else v.shape, v.dtype) for v in replica.params]
    traced = tf.function(run, autograph=False).get_concrete_function(*specs * mesh.size).graph
    params = {t.op.name: v.like() for t, v in zip(traced.inputs, replica.params * mesh.size)}
    outputs = [t.name for t in traced.outputs] + [f"^{op.name}" for op in traced.control_outputs]
    graph = import_graph(traced.as_graph_def(add_shapes=True), outputs, inputs=params)
    (call,) = (node for node in graph.nodes if node.op in CALLS)
    call.regions, graph.name = (replica,), name
    return graph


def _host_device(node: Node) -> str:
    """An op outside any computation runs on its core's host, or with the resource it uses."""
    device = tf.DeviceSpec.from_string(node.device)
    if device.device_type != "TPU":
        return node.device
    if any(value.is_resource for value in node.inputs):
        return ""
    return str(device.replace(device_type="CPU", device_index=0).to_string())


def _without_call(host: Graph) -> Graph:
    """A program that is one computation and nothing else, without the call around it."""
    (call,) = host.nodes
    (run,) = call.regions
    operands, results = dict(zip(run.params, call.inputs)), dict(zip(call.outputs, run.results))
    for node in run.nodes:
        node.inputs = [operands.get(value, value) for value in node.inputs]
    returned = [results.get(value, value) for value in host.results]
    return dataclasses.replace(host, nodes=run.nodes, results=returned, targets=run.targets)
