"""Makes each stage one function for all replicas, and puts a `strategy.run` around it.

    y = Stage(x)  ->  y0, y1 = TPUReplicatedOutput(replica(TPUReplicatedInput(x0, x1)))

What is left for the host is unrolled over the devices like any other program.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite.collectives import abstract, xla, xla_exchange
from tf_dtensor_rewrite.collectives.xla import XlaBackend
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.importer import import_graph
from tf_dtensor_rewrite.graph.ir import CALLS
from tf_dtensor_rewrite.graph.ops import BLOCK_INDEX, EXCHANGE
from tf_dtensor_rewrite.grappler_like.lower.lower_collectives import lower_collectives
from tf_dtensor_rewrite.grappler_like.schedule.order_effects import order_effects
from tf_dtensor_rewrite.grappler_like.simplify.prune import prune
from tf_dtensor_rewrite.grappler_like.simplify.xla_meaning import compile_marked
from tf_dtensor_rewrite.layouts import Mesh
from tf_dtensor_rewrite.layouts.replicas import strategy_of
from tf_dtensor_rewrite.targets.tpu import philox
from tf_dtensor_rewrite.targets.tpu.stages import outline_stages
from tf_dtensor_rewrite.targets.tpu.substitutes import substitute

_RUN, _CALL = "_strategy_run", "StatefulPartitionedCall"


def backend_for(meshes: Sequence[Mesh], config: Config) -> XlaBackend:
    """The back end for a program that has a TPU among its meshes."""
    if config.collectives == "raw_ops":
        raise MeshError('The "raw_ops" back end cannot reach a TPU. Use "xla" or "auto".')
    if any(len(mesh.local) < mesh.size for mesh in meshes):
        raise MeshError("One process drives a TPU, so its other meshes must lie in that process.")
    return XlaBackend(on_host=config.collectives == "local")


def finish(program: Graph, backend: XlaBackend) -> Graph:
    """The graph that the host runs. Leaves the program as it is."""
    program, calls = (program, []) if backend.on_host else outline_stages(substitute(program))
    for index, call in enumerate(calls):
        assert call.mesh is not None
        run = strategy_run(replica_function(call.regions[0]), call.mesh, f"stage_{index}")
        # Without a region the call is unrolled as a plain op, and `_join_calls` undoes that.
        call.op, call.regions = _CALL, ()
        call.attrs = {_RUN: run, "Tout": tuple(value.dtype for value in call.outputs)}
    host = lower_collectives(program, backend)
    for node in host.walk():
        node.device = _host_device(node)
    return compile_marked(_unwrapped(order_effects(prune(_join_calls(host)))))


def replica_function(stage: Graph) -> Graph:
    """A stage in ops that XLA compiles."""
    replica = prune(rewrite_nodes(stage.copy(), _lower))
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

    Args:
        name: Tells this computation from the program's others, as TensorFlow requires.
    """
    strategy, count = strategy_of(mesh.devices), len(replica.params)

    @tf.function(autograph=False)
    def stand_in(*operands: tf.Tensor) -> list[tf.Tensor]:
        tf.raw_ops.Assert(condition=True, data=[0])  # An effect, so that the call always runs.
        return [tf.raw_ops.FakeParam(dtype=v.dtype, shape=v.shape) for v in replica.results]

    def run(*tensors: tf.Tensor) -> Any:
        operands = strategy.experimental_distribute_values_from_function(
            lambda context: tensors[context.replica_id_in_sync_group * count :][:count]
        )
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
    """Moves an op outside any stage from a core to its host, or to the resource that it uses."""
    device = tf.DeviceSpec.from_string(node.device)
    if device.device_type != "TPU":
        return node.device
    if any(value.is_resource for value in node.inputs):
        return ""
    return str(device.replace(device_type="CPU", device_index=0).to_string())


def _join_calls(host: Graph) -> Graph:
    """Makes one call of the copies that unrolling made of each stage, one for each core."""
    copies: dict[Graph, list[Node]] = {}
    for node in host.nodes:
        for region in node.regions:
            _join_calls(region)
        if _RUN in node.attrs:
            copies.setdefault(node.attrs[_RUN], []).append(node)
    nodes = []
    for node in host.nodes:
        if (run := node.attrs.get(_RUN)) is None:
            nodes.append(node)
        elif node is copies[run][-1]:
            inputs = [value for copy in copies[run] for value in copy.inputs]
            outputs = [value for copy in copies[run] for value in copy.outputs]
            nodes.append(Node(_CALL, inputs, {}, outputs, origin=node.origin, regions=(run,)))
    host.nodes = nodes
    return host


def _unwrapped(host: Graph) -> Graph:
    """A program that is one stage and nothing else, without the call around it."""
    if len(host.nodes) != 1 or host.nodes[0].op != _CALL:
        return host
    (call,) = host.nodes
    (run,) = call.regions
    operands, results = dict(zip(run.params, call.inputs)), dict(zip(call.outputs, run.results))
    for node in run.nodes:
        node.inputs = [operands.get(value, value) for value in node.inputs]
    returned = [results.get(value, value) for value in host.results]
    return dataclasses.replace(host, nodes=run.nodes, results=returned, targets=run.targets)
