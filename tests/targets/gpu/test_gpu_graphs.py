"""Graphs for a GPU mesh, checked against TensorFlow's kernel registry. No GPU runs them."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import XY, T, assert_holds, grad, layout
from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.targets.cpu import CpuTarget
from tf_dtensor_rewrite.targets.gpu import GpuTarget, place_on_host

GPUS = dr.Mesh(XY, [f"GPU:{index}" for index in range(4)])
DTYPES = "float32 float16 bfloat16 float64 int8 int32 int64 uint16 bool complex64 string".split()

pytestmark = pytest.mark.skipif(
    not tf.test.is_built_with_gpu_support(), reason="this TensorFlow registers no GPU kernels"
)


def lower(fn, *inputs):
    specs = [dr.TensorSpec(t.shape, t.dtype, layout(t.spec, GPUS)) for t in inputs]
    return dr.function(fn).lower(*specs).graph_def


def all_nodes(graph_def):
    return itertools.chain(graph_def.node, *(f.node_def for f in graph_def.library.function))


def has_kernel(node):
    defaults = {a.name: a.default_value for a in tf_private.registered_op(node.op).attr}

    def allows(constraint):
        attr = node.attr.get(constraint.name) or defaults[constraint.name]
        given = [attr.type] if attr.type else attr.list.type
        return set(given) <= set(constraint.allowed_values.list.type)

    kernels = tf_private.kernels_of(node.op)
    return any(
        k.device_type in ("GPU", "DEFAULT") and all(map(allows, k.constraint)) for k in kernels
    )


def assert_runnable(graph_def):
    on_gpu = [node for node in all_nodes(graph_def) if "GPU" in node.device]
    assert on_gpu
    assert [node.op for node in on_gpu if not has_kernel(node)] == []


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_op_of_a_reshard_has_a_kernel_or_is_on_the_host(dtype):
    def move(x):
        turned = [dr.relayout(x, layout(spec, GPUS)) for spec in ("--", "yx", "(yx)-", "-x")]
        moved = [x[::-1], x[1:, ::2], tf.concat([x, x], 0), tf.reshape(x, [-1])]
        return turned + moved + ([] if dtype in ("bool", "string") else [tf.reduce_sum(x, 0)])

    assert_runnable(lower(move, T((7, 6), "xy", dtype)))


def test_a_training_step_stays_on_the_gpus_and_uses_nccl():
    def loss(x, up, down):
        return tf.nn.log_softmax(tf.nn.gelu(x @ up) @ down)

    graph_def = lower(grad(loss), T((7, 6), "x-"), T((6, 9), "-y"), T((9, 4), "y-"))
    assert_runnable(graph_def)
    assert not [node.op for node in all_nodes(graph_def) if "CPU" in node.device]
    collectives = [node for node in graph_def.node if node.op.startswith("Collective")]
    assert {node.attr["communication_hint"].s for node in collectives} == {b"nccl"}


def test_an_op_without_a_kernel_goes_to_the_host():
    graph_def = lower(lambda x: tf.strings.as_string(x + 1), T((4,), "x"))
    assert {n.device[-5:] for n in graph_def.node if n.op == "AsString"} == {"CPU:0"}


def test_all_gpus_start_their_collectives_in_one_order():
    def sums(x, y):
        return tf.reduce_max(x), dr.relayout(x, layout("-", GPUS)), tf.reduce_sum(y)

    graph_def = lower(sums, T((8,), "(xy)"), T((8,), "(xy)", "int32"))
    orders = []
    for device in GPUS.devices:
        own = [n for n in graph_def.node if n.op.startswith("Collective") and n.device == device]
        assert all(f"^{a.name}" in b.input for a, b in itertools.pairwise(own))
        assert tf.int32 not in [node.attr["T"].type for node in own]
        orders.append([node.op for node in own])
    assert len(orders[0]) == 4  # One more gather asks for the ranks.
    assert orders == orders[:1] * 4


def test_an_update_without_a_kernel_works_on_a_copy_on_the_host(monkeypatch):
    """CPUs stand in for the GPUs, so that the rewritten graph can run."""
    mesh, real = dr.Mesh(XY), place_on_host.has_gpu_kernel
    monkeypatch.setattr(pipeline, "target_for", lambda _, c: GpuTarget(CpuTarget([mesh], c)))
    monkeypatch.setattr(place_on_host, "is_gpu", lambda device: device in mesh.devices[1:])
    monkeypatch.setattr(
        place_on_host, "has_gpu_kernel", lambda op, attrs: "Apply" not in op and real(op, attrs)
    )
    v = dr.Variable(np.arange(8.0), layout("(xy)", mesh))

    @dr.function(config=dr.Config(fuse=False))
    def double():
        tf.raw_ops.ResourceApplyGradientDescent(var=v.handle, alpha=np.float64(-1), delta=v)
        return v + 1

    assert_holds(double(), np.arange(8.0) * 2 + 1, 0)
    assert_holds(v, np.arange(8.0) * 2, 0)
    updates = [node for node in double.lower().graph_def.node if "Apply" in node.op]
    assert [node.device for node in updates] == [mesh.devices[0]] * 4
    stored = [node for node in double.lower().graph_def.node if node.op == "VarHandleOp"]
    assert len({node.attr["shared_name"].s for node in stored}) == 3
