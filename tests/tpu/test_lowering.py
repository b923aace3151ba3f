"""What needs neither a TPU nor jaxlib: meshes, variables, the traced graph, and refusals."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import T, assert_holds, compare, layout
from tests.tpu import bridge
from tests.tpu.simulator import tpu_strategy
from tf_dtensor_rewrite.graph import Builder, Graph, Value, attrs, ops
from tf_dtensor_rewrite.graph.importer import import_graph
from tf_dtensor_rewrite.graph.kernels import is_tpu_build
from tf_dtensor_rewrite.targets.tpu.kernels import NOT_BRIDGED
from tf_dtensor_rewrite.targets.tpu.replicate import strategy_run


def lower(fn, mesh, dtype=tf.float32, config=None):
    return dr.function(fn, config=config).lower(dr.TensorSpec((6, 8), dtype, layout("xy", mesh)))


def all_ops(graph_def):
    nested = [node for function in graph_def.library.function for node in function.node_def]
    return [node.op for node in [*graph_def.node, *nested]]


def test_a_mesh_has_its_strategys_replicas_in_order(mesh, strategy):
    assert mesh.devices == strategy.extended.worker_devices
    assert [device[-1] for device in mesh.devices] == list("01236745")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dr.Mesh({"x": 8}, strategy=tpu_strategy(None)), "needs a DeviceAssignment"),
        (lambda: dr.Mesh({"x": 4}, strategy=tpu_strategy()), "has 8 replicas"),
        (lambda: dr.Mesh({"x": 1}, ["TPU:1"], strategy=tpu_strategy([0])), "Leave `devices` out"),
        (lambda: dr.Mesh({"x": 1}, strategy=tf.distribute.get_strategy()), "must be a TPUStrategy"),
    ],
)
def test_a_strategy_that_does_not_fit_is_refused(make, message):
    with pytest.raises(dr.MeshError, match=message):
        make()


def test_tpu_devices_need_their_strategy():
    mesh = dr.Mesh({"x": 2, "y": 1}, ["TPU:7", "TPU:0"])
    with pytest.raises(dr.MeshError, match="strategy=tpu_strategy"):
        lower(tf.sin, mesh)


def test_raw_ops_cannot_reach_a_tpu(mesh):
    with pytest.raises(dr.MeshError, match='Use "xla"'):
        lower(tf.sin, mesh, config=dr.Config(collectives="raw_ops"))


@pytest.mark.parametrize("fn", [lambda x: x, tf.zeros_like, tf.reduce_sum])
def test_the_graph_def_holds_one_strategy_run(mesh, fn):
    graph_def = lower(fn, mesh).graph_def
    (metadata,) = (node for node in graph_def.node if node.op == "TPUReplicateMetadata")
    assert metadata.attr["num_replicas"].i == 8 and metadata.attr["device_assignment"].list.i
    assert not [op for op in all_ops(graph_def) if op.startswith(("DTensor", "Mesh", "Collective"))]
    with tf.Graph().as_default():
        tf.graph_util.import_graph_def(graph_def)


@pytest.mark.tpu
def test_xlas_kernels_are_known_before_any_op_has_run():
    script = """
from tf_dtensor_rewrite import tf_private
assert any(kernel.device_type == "XLA_CPU_JIT" for kernel in tf_private.kernels_of("Sin"))
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, timeout=240, cwd=Path(__file__).parents[2]
    )


@pytest.mark.tpu
def test_without_hardware_a_call_gets_as_far_as_a_plain_strategy_run(mesh, strategy):
    @tf.function
    def plain(x):
        return strategy.run(tf.sin, (x,))

    reason = "No TPU_SYSTEM device found" if is_tpu_build() else "No OpKernel .* 'TPUReplicate"
    for call in (plain, dr.function(tf.sin, mesh=mesh)):
        with pytest.raises(tf.errors.InvalidArgumentError, match=reason):
            call(tf.ones(2))


def test_the_replicas_function_does_not_grow_with_the_mesh():
    def size(count):
        mesh = dr.Mesh({"x": 1, "y": count}, strategy=tpu_strategy(range(count)))
        graph_def = lower(lambda x: tf.matmul(x, x, transpose_b=True), mesh).graph_def
        return sum(len(function.node_def) for function in graph_def.library.function)

    assert size(2) == size(8)


def test_the_bridge_takes_a_graph_that_the_host_shares(mesh):
    total = tf.Variable(tf.ones(8))

    def accumulate(x):
        return x + total.assign_add(tf.reduce_sum(x * total, 0))

    graph_def = lower(accumulate, mesh).graph_def
    *blocks, handle = (node.name for node in graph_def.node if node.op == "Placeholder")
    params = {name: Value(tf.float32, (3, 2)) for name in blocks}
    params[handle] = Value(tf.resource, (8,), tf.float32)
    graph = import_graph(graph_def, [f"output_{i}" for i in range(8)], inputs=params)
    text = bridge.clustered(graph)
    assert text.count("tf_device.cluster_func") == 2 and "TPUReplicate" not in text


@pytest.mark.parametrize(
    ("fn", "dtype", "message"),
    [
        (lambda x: tf.py_function(abs, [x], x.dtype), tf.float32, "EagerPyFunc has no TPU kernel"),
        (lambda x: tf.linalg.logm(x[:, :6]), tf.complex64, "MatrixLogarithm has no TPU kernel"),
        (lambda x: tf.cumsum(x), tf.int8, "Cumsum has no TPU kernel for int8"),
        (
            lambda x: tf.map_fn(lambda row: tf.math.special.dawsn(row), x),
            tf.float32,
            "Dawsn has no TPU",
        ),
    ],
)
def test_an_op_without_a_kernel_is_refused_with_its_line(mesh, fn, dtype, message):
    with pytest.raises(ValueError, match=rf"test_lowering\.py:\d+ .*{message}"):
        lower(fn, mesh, dtype)


@pytest.mark.tpu
@pytest.mark.parametrize("op", NOT_BRIDGED)
def test_an_op_is_listed_as_rejected_only_if_the_bridge_rejects_it(mesh, op):
    signature, replica = ops.op_def(op), Graph()
    guesses = {"list(int)": (1, 1, 1, 1), "string": "SAME"}
    given = {attr.name: guesses.get(attr.type) or simplest_dtype(attr) for attr in signature.attr}
    given |= attrs.defaults(op)
    for dtype in (dtype for arg in signature.input_arg for dtype in ops.arg_dtypes(arg, given)):
        is_variable = dtype == tf.resource
        replica.params.append(
            Value(dtype, (2, 2), tf.float32) if is_variable else Value(dtype, None)
        )
    replica.results = [Value(dtype, None) for dtype in ops.output_dtypes(op, given)]
    replica.targets = [Builder(replica.nodes).add(op, replica.params, given, replica.results)]
    with pytest.raises(tf.errors.OpError, match=f"{op}' op isn't compilable"):
        bridge.clustered(strategy_run(replica, mesh, "probe"))


def simplest_dtype(attr):
    allowed = attr.allowed_values.list.type
    return tf.float32 if not allowed or tf.float32.as_datatype_enum in allowed else tf.int32


def test_complex128_is_refused_where_tensorflow_knows_the_tpu(mesh):
    if is_tpu_build():
        with pytest.raises(ValueError, match="Mul has no TPU kernel for complex128"):
            lower(lambda x: x * x, mesh, tf.complex128)
    else:
        assert "Mul" in all_ops(lower(lambda x: x * x, mesh, tf.complex128).graph_def)


def test_an_unbounded_loop_cannot_be_differentiated(mesh):
    def gradient(x):
        y = tf.while_loop(lambda y: tf.reduce_sum(y) < 9, lambda y: [y * y], [x])
        return tf.gradients(y, x)

    with pytest.raises(ValueError, match="maximum_iterations"):
        lower(gradient, mesh)


def test_variables_and_shards_are_made_without_compiling(mesh):
    def initial():
        return tf.random.stateless_truncated_normal((5, 6), [1, 2])

    w = dr.Variable(initial, layout("xy", mesh))
    assert_holds(w, initial(), tol=0)
    w.assign_add(dr.shard(np.ones((5, 6), np.float32), w.layout))
    assert_holds(w, initial() + 1, tol=0)


def test_an_initial_value_needs_no_tpu_kernel(mesh):
    w = dr.Variable(lambda: tf.strings.to_number(tf.as_string(tf.eye(5))), layout("xy", mesh))
    assert_holds(w, np.eye(5, dtype=np.float32))


def test_a_keras_step_lowers_to_one_strategy_run(mesh):
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(12), keras.layers.Dropout(0.5)])
    model.compile("adam", "mse")
    dr.keras.distribute(model, mesh, {"kernel": (None, "y")}, batch_axis="x")
    program = dr.keras.lower(model, T((8, 5)).array(), T((8, 12)).array())
    assert all_ops(program.graph_def).count("TPUReplicateMetadata") == 1


def test_the_local_back_end_runs_a_tpus_program_on_the_host(mesh):
    def step(x, w):
        return w.assign_add(tf.matmul(x, x, transpose_a=True))[1:]

    x, w = T((5, 6), "xy"), T((6, 6), "y-", variable=True)
    program = compare(step, x, w, mesh=mesh, config=dr.Config(collectives="local"))
    assert "TPUReplicateMetadata" not in all_ops(program.graph_def)
