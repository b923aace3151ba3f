"""Every private name of TensorFlow that the package uses, so that an upgrade touches one file."""

import contextlib
import copy
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef, FunctionDefLibrary
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.core.function import trace_type as trace_types
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.autograph.operators import control_flow
from tensorflow.python.checkpoint import checkpoint
from tensorflow.python.checkpoint.functional_saver import MultiDeviceSaver
from tensorflow.python.data.ops.dataset_ops import _VariantDataset as VariantDataset
from tensorflow.python.eager import context, core, execute, record
from tensorflow.python.eager.cancellation import CancellationManager
from tensorflow.python.eager.lift_to_graph import UnliftableError, lift_to_graph
from tensorflow.python.eager.polymorphic_function import function_context, polymorphic_function
from tensorflow.python.framework import kernels, op_def_registry, ops, random_seed
from tensorflow.python.framework.composite_tensor_gradient import CompositeTensorGradient
from tensorflow.python.framework.none_tensor import NoneTensorSpec
from tensorflow.python.ops import handle_data_util
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable, variable_accessed
from tensorflow.python.saved_model.function_deserialization import load_function_def_library
from tensorflow.python.saved_model.save_context import in_save_context
from tensorflow.python.training.saving.saveable_object import SaveableObject, SaveSpec
from tensorflow.python.training.saving.saveable_object_util import SaveableCompatibilityConverter

__all__ = [
    "AttrValue",
    "BaseResourceVariable",
    "CancellationManager",
    "CompositeTensorGradient",
    "EagerTensor",
    "FunctionDef",
    "GraphDef",
    "MultiDeviceSaver",
    "NodeDef",
    "NoneTensorSpec",
    "OpDef",
    "SaveSpec",
    "SaveableObject",
    "SavedModel",
    "TrackableObjectGraph",
    "UnliftableError",
    "VariantDataset",
    "context",
    "in_save_context",
    "record",
    "variable_accessed",
]

# AutoGraph converts whatever a user's function calls. In this package it has nothing to convert.
autograph_config.CONVERSION_RULES += (autograph_config.DoNotConvert("tf_dtensor_rewrite"),)

EagerTensor = ops.EagerTensor
CompositeTensor = tf.__internal__.CompositeTensor
ANONYMOUS: str = context.anonymous_name()
"""The shared name that gives a resource to its handle alone, and frees it with that handle."""

RUN_ACROSS_DEVICES = {"_lower_using_switch_merge": True}
"""Has an If, a Case or a While turned into Switch and Merge nodes, which may span devices."""
NOT_INLINED = {"_noinline": True}
"""Keeps a function from being merged into its caller."""
NO_SHAPE_INFERENCE = {"_disable_call_shape_inference": True}
"""Keeps TensorFlow from walking a function for its shapes each time that a call of it is built."""
MUST_COMPILE = "_XlaMustCompile"
"""The attribute of a function, or of a call to it, that `jit_compile=True` sets."""
COLOCATION = "_class"
"""The attribute that names the ops with which an op must share its device."""
OVERRIDDEN = {
    BaseResourceVariable: (
        *("_variable_call", "_read_variable_op", "_gather_saveables_for_checkpoint"),
        *("_restore_from_tensors", "_copy_trackable_to_cpu"),
    ),
    tf.TypeSpec: ("_serialize", "_component_specs", "_to_components", "_from_components"),
    CompositeTensor: ("_type_spec",),
}
"""The private members that Variable and ShardedTensor override, as TensorFlow's own classes do."""
SLICE_ASSIGN = "_strided_slice_assign"
"""The method of a variable that `v[i].assign(x)` calls."""
DESTROY_RESOURCE = "_destroy_resource"
"""The child of a saved resource that is called when Python collects the loaded resource."""

ONEDNN_OPS = {op: f"_Mkl{op}" for op in ("MatMul", "BatchMatMulV2")}
"""oneDNN's version of each op, which takes the same operands and `ONEDNN_LABEL` besides."""
ONEDNN_LABEL = {"_kernel": "MklNameChangeOp"}

could_possibly_record: Callable[[], bool] = record.could_possibly_record
trace_type: Callable[[Any], Any] = trace_types.from_value
"""What tf.function compares to decide whether to trace again for an argument."""
registered_op: Callable[[str], Any] = op_def_registry.get


def run_op(op: str, inputs: Sequence[Any], attrs: tuple[Any, ...], outputs: int) -> list[tf.Tensor]:
    """Runs an op or a registered function now, even in the middle of a trace."""
    return execute.quick_execute(op, outputs, inputs, attrs, context.context()) or []


def grappler_attrs() -> tuple[Any, ...]:
    """The attributes with which a call goes through Grappler, as a tf.function's does."""
    attrs = context.context().function_call_options.as_attrs()
    return tuple(item for pair in attrs.items() for item in pair)


def run_each(
    op: str, operands: Sequence[Sequence[tf.Tensor]], attrs: tuple[Any, ...], outputs: int
) -> list[Any]:
    """Runs an op now on each list of operands.

    No Python code runs in between, so neither does a signal handler, and Ctrl-C has to wait.
    """
    eager = context.context()
    calls = [(eager._handle, eager.device_name, op, each, attrs, outputs) for each in operands]
    try:
        return list(itertools.starmap(pywrap_tfe.TFE_Py_Execute, calls))
    except core._NotOkStatusException as error:
        raise core._status_to_exception(error) from None


def device_assignment(strategy: tf.distribute.Strategy) -> Any:
    """The DeviceAssignment that a TPUStrategy was made with, or None."""
    return strategy.extended._device_assignment


def pool_size() -> int:
    """The number of threads on which TensorFlow runs the ops of functions."""
    chosen = tf.config.threading.get_inter_op_parallelism_threads()
    chosen = chosen or int(os.environ.get("TF_NUM_INTEROP_THREADS") or 0)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(chosen if chosen > 0 else cores or 1)


def in_strategy_scope() -> bool:
    """tf.function keeps separate traces for calls under a strategy's scope."""
    return bool(ops.get_default_graph()._distribution_strategy_stack)


def keep_traces_apart(situation: Callable[[], object]) -> None:
    """Makes every tf.function keep separate traces for each true value of `situation()`."""
    usual = function_context.make_function_context

    def make_function_context(scope_type: Any = None) -> Any:
        found, key = usual(scope_type), situation()
        return found._replace(context=(found.context, situation, key)) if key else found

    function_context.make_function_context = make_function_context


def is_argument_of_trace(handle: tf.Tensor) -> bool:
    """Whether a variable was passed to a function that is being traced now."""
    graph = tf.compat.v1.get_default_graph()
    while hasattr(graph, "outer_graph") and handle not in graph._resource_tensor_inputs:
        graph = graph.outer_graph
    return hasattr(graph, "outer_graph")


def default_arguments(function: Any) -> Mapping[str, Any]:
    """The default value of each parameter of a tf.function that has one."""
    return getattr(function, "_default_values", None) or {}


def forget_dead_traces(function: Any) -> None:
    """Frees the traces of a tf.function that use a deleted variable, and so cannot be called."""
    if not (cache := getattr(function, "_function_cache", None)):
        return
    for (scope, signature), trace in list(cache._primary.items()):
        if any(variable() is None for variable in trace.graph._weak_variables):
            cache.delete(signature, scope)


def forget_traces(function: Any) -> None:
    """Empties the cache of a tf.function, which has no bound of its own."""
    function._function_cache.clear()


def reduces_retracing(function: Any) -> bool:
    return bool(getattr(function, "_reduce_retracing", False))


def has_fixed_traces(function: Any) -> bool:
    """Whether it is a concrete function or a loaded one, which cannot be traced again."""
    is_concrete = isinstance(function, tf.types.experimental.ConcreteFunction)
    return is_concrete or hasattr(function, "concrete_functions")


def component_specs(spec: tf.TypeSpec) -> list[tf.TypeSpec]:
    """The types of a composite's parts, which may be composites themselves."""
    return list(tf.nest.flatten(spec._component_specs))


def components(spec: tf.TypeSpec, value: Any) -> list[Any]:
    return list(tf.nest.flatten(spec._to_components(value)))


def with_any_rows(spec: tf.TypeSpec) -> tf.TypeSpec:
    """The type of a batch, without its size."""
    return spec._unbatch()._batch(None) if hasattr(spec, "_unbatch") else with_ranks_only(spec)


def with_ranks_only(spec: tf.TypeSpec) -> tf.TypeSpec:
    """A type without its sizes."""
    return spec._with_tensor_ranks_only()


class SaveableAsPlain(polymorphic_function.Function):
    """A callable that tf.saved_model.save takes for the tf.function `self.saved_function()`.

    `save` looks for instances of tf.function's class, and silently passes over other callables.
    """

    def saved_function(self) -> Any:
        raise NotImplementedError

    name = property(lambda self: self.saved_function().name)
    input_signature = property(lambda self: self.saved_function().input_signature)
    function_spec = property(lambda self: self.saved_function().function_spec)
    function_type = property(lambda self: self.saved_function().function_type)
    python_function = property(lambda self: self.saved_function().python_function)
    _jit_compile = property(lambda self: self.saved_function()._jit_compile)

    def get_concrete_function(self, *args: Any, **kwargs: Any) -> Any:
        return self.saved_function().get_concrete_function(*args, **kwargs)

    def _get_concrete_function_garbage_collected(self, *args: Any, **kwargs: Any) -> Any:
        return self.saved_function()._get_concrete_function_garbage_collected(*args, **kwargs)

    def _list_all_concrete_functions_for_serialization(self) -> Any:
        return self.saved_function()._list_all_concrete_functions_for_serialization()

    def __getstate__(self) -> Any:
        return self.__dict__

    def __setstate__(self, state: Any) -> None:
        self.__dict__.update(state)


def tensor_id(tensor: tf.Tensor) -> int:
    """A number that no other eager tensor of this process has had."""
    return int(tensor._id)


def host_tensor(array: Any, dtype: tf.DType) -> tf.Tensor:
    """An eager tensor on the host, even in the middle of a trace."""
    context.ensure_initialized()
    return EagerTensor(array, "/device:CPU:0", dtype.as_datatype_enum)


def share_with(tensor: tf.Tensor, device: str) -> tf.Tensor:
    """An eager tensor on another device, without an op. Between CPUs it is the same buffer."""
    return tensor._copy(device_name=device)


def add_function(function: FunctionDef) -> None:
    """Registers a function with the eager runtime."""
    context.ensure_initialized()
    context.context().add_function_def(function)


def call_functions(functions: Sequence[FunctionDef], inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """Traces a call of the last function, which may call the others. They live with the trace."""
    loaded = load_function_def_library(FunctionDefLibrary(function=functions))
    callee = loaded[functions[-1].signature.name]
    callee.add_to_graph()
    dtypes = [tensor.dtype for tensor in callee.outputs]
    outputs = tf.raw_ops.StatefulPartitionedCall(args=inputs, Tout=dtypes, f=callee.name)
    return outputs if dtypes else []


def has_function(name: str) -> bool:
    return bool(context.context().has_function(name))


def remove_function(name: str) -> None:
    context.context().remove_function(name)


def handle_content(handle: tf.Tensor) -> tuple[tf.DType, tf.TensorShape] | None:
    """The dtype and shape of the one tensor that a handle holds, if TensorFlow knows them."""
    data = handle_data_util.get_resource_handle_data(handle)
    if data is None or not data.is_set or len(data.shape_and_type) != 1:
        return None
    held = data.shape_and_type[0]
    return (tf.as_dtype(held.dtype), tf.TensorShape(held.shape)) if held.dtype else None


def set_handle_content(handle: tf.Tensor, dtype: tf.DType, shape: Any) -> None:
    handle_data_util.set_handle_data(handle, handle_data_util.create_handle_data(shape, dtype))


copy_handle_data: Callable[[tf.Tensor, tf.Tensor], None] = handle_data_util.copy_handle_data


def with_autograph(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A user's function that we call, converted unless AutoGraph is turned off around the call."""
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(fn, autograph.control_status_ctx())


def call_with_captures(
    concrete: Any, captures: list[tf.Tensor], attrs: Mapping[str, AttrValue]
) -> Any:
    """Traces a call without arguments, with these tensors in place of the function's captures."""
    with tf.compat.v1.get_default_graph()._attr_scope(dict(attrs)):
        return concrete._call_flat([], captures)


def function_graph(graph: tf.Graph, name: str) -> tf.Graph | None:
    """The traced graph of a function that `graph` calls."""
    return getattr(graph._functions.get(name), "graph", None)


def set_attr(tensor: tf.Tensor, name: str, value: AttrValue) -> None:
    """Sets an attribute on the op that makes a symbolic tensor."""
    tensor.op._set_attr(name, value)


def capture_at_call_time(get: Callable[[], tf.Tensor], spec: tf.TensorSpec, key: Any) -> tf.Tensor:
    """A tensor of the function being traced, which each of its calls gets from `get`."""
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):  # Nothing would feed a branch's own.
        graph = graph.outer_graph
    with graph.as_default():
        return graph.capture_call_time_value(get, spec, key=key)


def call_time_captures(graph: tf.Graph) -> list[Any]:
    """The keys given to `capture_call_time_value`, in the order of the graph's last inputs."""
    return list(graph._function_captures.by_ref_internal)


def kernels_of(op: str) -> Sequence[Any]:
    """The KernelDefs that are registered for an op, on all types of device."""
    # XLA registers its kernels when the first op runs.
    run_op("Neg", [host_tensor(0.0, tf.float32)], ("T", tf.float32.as_datatype_enum), 1)
    return list(kernels.get_registered_kernels_for_op(op).kernel)


@functools.cache
def has_onednn_kernel(op: str) -> bool:
    """Whether this build of TensorFlow can run oneDNN's version of one of `ONEDNN_OPS`."""
    return bool(kernels.get_registered_kernels_for_op(ONEDNN_OPS[op]).kernel)


def recompute(tensor: tf.Tensor) -> tf.Tensor:
    """Copies what computes a tensor of another trace into this one. It may use no argument."""
    here, captures = tf.compat.v1.get_default_graph(), tensor.graph.internal_captures
    return lift_to_graph([tensor], here, sources=captures, handle_captures=True)[tensor]


@contextlib.contextmanager
def eager_seeds() -> Iterator[None]:
    """Seeds a trace's random ops as eager ones are. Otherwise every trace draws the same."""
    graph, eager = tf.compat.v1.get_default_graph(), context.context()
    if context.global_seed() is None:
        yield
        return
    state = eager._rng.getstate()
    first = random_seed._graph_to_seed_dict[graph] = context.internal_operation_seed()
    yield
    if random_seed._graph_to_seed_dict[graph] == first:
        eager._rng.setstate(state)


def run_cancellable(
    op: str,
    inputs: Sequence[Any],
    attrs: tuple[Any, ...],
    outputs: int,
    manager: CancellationManager,
) -> list[tf.Tensor]:
    """Runs a registered function so that another thread can cancel it."""
    eager = context.context()
    return execute.execute_with_cancellation(op, outputs, inputs, attrs, eager, manager) or []


def has_started() -> bool:
    """Whether TensorFlow has made its devices, after which it cannot join a cluster."""
    return context.context()._context_handle is not None


def start_server(
    server: tf.train.ServerDef, leader: str, jobs: Mapping[str, int], heartbeat_ms: int
) -> None:
    """Joins a cluster as MultiWorkerMirroredStrategy does. Returns once all have joined."""
    eager = context.context()
    job_type = context.coordination_config_pb2.CoordinatedJob  # Its module moves between releases.
    own = f"/job:{server.job_name}/task:{server.task_index}"
    eager.configure_collective_ops(leader, scoped_allocator_enabled_ops=(), device_filters=(own,))
    eager.configure_coordination_service(
        "standalone",
        leader,
        heartbeat_timeout_in_ms=heartbeat_ms,
        coordinated_jobs=[job_type(name=job, num_tasks=n) for job, n in jobs.items()],
    )
    server = copy.deepcopy(server)
    server.default_session_config.CopyFrom(eager.config)
    # A collective's message is a list of strings, each allocated twice. The default size is 4 KiB.
    server.default_session_config.experimental.recv_buf_max_chunk = 1 << 16
    eager.enable_collective_ops(server)
    eager.ensure_initialized()


def track(owner: Any, name: str, child: Any) -> None:
    """Has a checkpoint that holds the owner hold the child too."""
    owner._track_trackable(child, name)


class PythonState(tf.train.experimental.PythonState):
    """State that an asynchronous checkpoint takes when it starts, and not when it gets to write."""

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        snapshot = object_map.setdefault(self, _Text())
        tf.py_function(lambda: snapshot.deserialize(self.serialize()), [], [])  # It may be traced.


class _Text(tf.train.experimental.PythonState):
    def serialize(self) -> str:
        return self.text

    def deserialize(self, string_value: str) -> None:
        self.text: str = string_value


def iterator_state(iterator: tf.data.Iterator) -> str:
    """Where an iterator stands, with all that it has buffered, as text."""
    return iterator._save().numpy().decode()


def set_iterator_state(iterator: tf.data.Iterator, state: str) -> None:
    iterator._restore(state)


def loop_like_an_iterator(dataset: type, iterator: type) -> None:
    """Has AutoGraph trace a `for` over these types through `get_next_as_optional`."""

    def loop(iterable: Any, *rest: Any) -> None:
        control_flow._tf_iterator_for_stmt(iter(iterable), *rest)

    loops = control_flow.for_loop_registry
    loops._registry = {dataset: loop, iterator: loop} | loops._registry  # The first match wins.


class HandleWrapper:
    """Makes a composite tensor of a class that is built from `(handle, element_spec, layouts)`."""

    handle: tf.Tensor
    element_spec: Any
    layouts: Any

    @property
    def _type_spec(self) -> tf.TypeSpec:
        return _WrapperSpec(type(self), self.handle.dtype, self.element_spec, self.layouts)

    def __tf_tracing_type__(self, context: Any) -> tf.TypeSpec:
        return self._type_spec


class _WrapperSpec(tf.TypeSpec):
    def __init__(self, kind: type, dtype: tf.DType, element_spec: Any, layouts: Any) -> None:
        self._kind, self._dtype, self._facts = kind, dtype, (element_spec, layouts)

    @property
    def value_type(self) -> type:
        return self._kind

    def _serialize(self) -> tuple[Any, ...]:
        element_spec, layouts = self._facts
        return self._dtype, element_spec, tuple(layout.to_string() for layout in layouts)

    def _without_tensor_names(self) -> tf.TypeSpec:
        return self

    def _with_tensor_ranks_only(self) -> tf.TypeSpec:
        return self

    def most_specific_common_supertype(self, others: Sequence[Any]) -> tf.TypeSpec | None:
        return self if all(other == self for other in others) else None

    @property
    def _component_specs(self) -> tuple[tf.TensorSpec]:
        return (tf.TensorSpec([], self._dtype),)

    def _to_components(self, value: HandleWrapper) -> tuple[tf.Tensor]:
        return (value.handle,)

    def _from_components(self, components: Sequence[tf.Tensor]) -> Any:
        return self._kind(components[0], *self._facts)


WRITE_CHECKPOINT = tf.train.Checkpoint, "_write"
"""The method, by its class and name, that `save`, `write` and a CheckpointManager all call."""
WRITE_FILES = checkpoint.TrackableSaver, "_save_cached_when_graph_building"
"""The method that it calls in turn, unless the save is asynchronous, to write the files."""

record_latest_checkpoint: Callable[[str], None] = checkpoint._update_checkpoint_state_internal
run_write_callbacks: Callable[[Sequence[Any], str], None] = checkpoint._execute_callbacks


def saver_of(owner: tf.train.Checkpoint) -> Any:
    return owner._saver


def checkpoint_entries(saver: Any, graph_tensor: Any = None) -> tuple[dict[Any, Any], Any, Any]:
    """What a saver would write for each object, a session's feeds, and the registered savers."""
    entries, feeds, registered, _ = saver._gather_serialized_tensors(graph_tensor)
    return entries, feeds, registered


def written_by(entry: Any) -> list[Any]:
    """The object behind each SaveableObject of a checkpoint's entry, if it has any."""
    has_saveables = isinstance(entry, SaveableCompatibilityConverter)
    return [saveable.op for saveable in entry.saveables] if has_saveables else []


class SavedResource(tf.saved_model.experimental.TrackableResource):
    """A resource that a SavedModel creates on a device, and initialises by a given tf.function."""

    def __init__(self, device: str, initializer: Any) -> None:
        super().__init__(device=device)
        self._initializer = initializer

    def create_handle(self) -> tf.Tensor:
        raise NotImplementedError

    def _create_resource(self) -> tf.Tensor:
        return self.create_handle()

    def _trackable_children(self, save_type: str = "checkpoint", **_: Any) -> dict[str, Any]:
        if save_type != "savedmodel":
            return {}
        create = tf.function(self._create_resource, input_signature=[], autograph=False)
        return {"_create_resource": create, "_initialize": self._initializer}


class SavedTensors(SavedResource):
    """An object that says for itself which tensors a checkpoint has of it, and what it holds.

    It is a resource because TensorFlow fails to save any other such object again after loading it.
    """

    _exported: Mapping[Any, Any] | None = None

    def save_tensors(self) -> dict[str, tf.Tensor]:
        raise NotImplementedError

    def restore_tensors(self, tensors: Mapping[str, tf.Tensor]) -> None:
        raise NotImplementedError

    def children(self, *, in_saved_model: bool) -> dict[str, Any]:
        raise NotImplementedError

    def exported(self, child: Any) -> Any:
        """The child, or its copy while the graph that a session loads is being written."""
        return child if self._exported is None else self._exported.get(child, child)

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return self.save_tensors()

    def _restore_from_tensors(self, restored_tensors: Mapping[str, tf.Tensor]) -> None:
        self.restore_tensors(restored_tensors)

    def _trackable_children(self, save_type: str = "checkpoint", **_: Any) -> dict[str, Any]:
        own = self.children(in_saved_model=save_type == "savedmodel")
        return super()._trackable_children(save_type) | own

    def _export_to_saved_model_graph(self, object_map: Any, **options: Any) -> list[Any]:
        handles = super()._export_to_saved_model_graph(object_map=object_map, **options)
        object_map[self]._exported = object_map
        return list(handles)
