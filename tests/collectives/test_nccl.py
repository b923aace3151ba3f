"""The graphs that GPUs get, run on CPUs under a model of what TensorFlow's NCCL kernels do."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import T, assert_holds, compare, kinds, layout
from tf_dtensor_rewrite.collectives import kernels, raw_ops
from tf_dtensor_rewrite.graph import rewrite_nodes
from tf_dtensor_rewrite.layouts import devices

NCCL_DTYPES = (tf.float16, tf.float32, tf.float64, tf.int64)
INTEGERS = "int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()
FLOATS = "float16 bfloat16 float32 float64".split()
DTYPES = [*FLOATS, *INTEGERS, "complex64", "complex128"]
SHUFFLED = dr.Mesh({"x": 4}, [f"CPU:{index}" for index in (2, 0, 3, 1)])


def nccl_model(b, node):
    """Refuses what NCCL's kernels refuse, and replaces those that CPUs lack or do better."""
    if not node.op.startswith("Collective"):
        return None
    assert node.attrs["T"] in NCCL_DTYPES
    assert node.attrs["communication_hint"] == "nccl"
    assert node.op != "CollectiveAllToAllV2"
    operand, *keys = node.inputs
    if node.op == "CollectiveReduceScatterV2":
        total = b.add("CollectiveReduceV2", node.inputs, node.attrs, [operand.like()]).output
        rank = sorted(SHUFFLED.devices).index(node.device)
        return [b.Split(0, total, num_split=SHUFFLED.size)[rank]]
    if node.attrs.get("merge_op") in ("Max", "Min") and operand.dtype.is_floating:
        neutral = -np.inf if node.attrs["merge_op"] == "Max" else np.inf
        operand = b.SelectV2(b.IsNan(operand), neutral, operand)
        return b.add(node.op, [operand, *keys], node.attrs, [node.output.like()]).outputs
    return None


@pytest.fixture(params=["ranks asked beforehand", "ranks asked in the graph"])
def as_on_gpus(request, monkeypatch):
    for module in (kernels, raw_ops):
        monkeypatch.setattr(module, "is_gpu", lambda device: True)
    if request.param == "ranks asked in the graph":
        monkeypatch.setattr(raw_ops.RawOpsBackend, "query_devices", lambda self, program: None)

    def after_pass(name, graph):
        if name == "lower_collectives":
            rewrite_nodes(graph, nccl_model)

    return dr.Config(collectives="raw_ops", fuse=False, after_pass=after_pass)


@pytest.mark.parametrize("dtype", [*DTYPES, "bool", "string"])
def test_moves_every_dtype(as_on_gpus, dtype):
    x = T((4, 12, 4), "-x-", dtype, high=100)
    for out, kind in [("---", "all_gather"), ("x--", "all_to_all"), ("--x", "all_to_all")]:
        program = compare(lambda x: x, x, mesh=SHUFFLED, config=as_on_gpus, out=out, tol=0)
        assert kinds(program) == [kind]


@pytest.mark.parametrize("dtype", DTYPES)
def test_sums_every_dtype(as_on_gpus, dtype):
    high = np.iinfo(dtype).max - 16 if dtype in INTEGERS else 0  # These sums wrap around.
    value = (np.arange(128).reshape(4, 4, 8) % 7).astype(tf.as_dtype(dtype).as_numpy_dtype)
    x = T(value.shape, "x--", dtype, value=value + np.array(high, value.dtype))

    def sums(x):
        return [tf.reduce_sum(term, 0) for term in (x, x + x, x + x + x)]

    compare(sums, x, mesh=SHUFFLED, config=as_on_gpus, out="--,x-,-x", tol=0)


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS])
def test_takes_extremes_and_products_of_every_dtype(as_on_gpus, dtype):
    limits = tf.as_dtype(dtype)
    odd = [np.nan, -np.inf] if dtype in FLOATS else [limits.max, limits.min]
    value = np.array([[1, 2, 3], [odd[0], 1, 2], [2, 1, 1], [3, odd[1], 2]], limits.as_numpy_dtype)

    def reduce(x):
        reductions = [tf.reduce_max, tf.reduce_min, tf.reduce_prod]
        truths = [tf.reduce_any(x > 2, 0), tf.reduce_all(x < 3, 0)]
        return [fn(x, 0) for fn in reductions] + truths

    x = T((4, 3), "x-", dtype, value=value)
    got = dr.function(reduce, config=as_on_gpus)(x.sharded(SHUFFLED))
    for sharded, want in zip(got, reduce(x.plain())):
        assert_holds(sharded, want, 1e-9)


def test_multiplies_complex_numbers(as_on_gpus):
    x = T((4, 3), "x-", "complex64")
    compare(lambda x: tf.reduce_prod(x, 0), x, mesh=SHUFFLED, config=as_on_gpus)


def collectives_on(mesh):
    """The op, dtype and hint of each collective of a bfloat16 program that has every kind."""

    def everything(x):
        product = tf.matmul(x, x, transpose_a=True)
        moved = dr.relayout(x, layout("--", mesh)), dr.relayout(-x, layout("-x", mesh))
        return tf.reduce_sum(x), dr.relayout(product, layout("x-", mesh)), moved

    spec = dr.TensorSpec([256, 4], tf.bfloat16, layout("x-", mesh))
    return {
        (node.op, tf.as_dtype(node.attr["T"].type), node.attr["communication_hint"].s.decode())
        for node in dr.function(everything).lower(spec).graph_def.node
        if node.op.startswith("Collective")
    }


def test_between_hosts_only_the_all_to_all_avoids_nccl(monkeypatch):
    tasks = [f"/job:worker/replica:0/task:{index}/device:" for index in range(2)]
    hosts = tuple(f"{task}CPU:0" for task in tasks)
    monkeypatch.setattr(devices, "_IDENTITY", devices._Identity(hosts[0], hosts))
    found = collectives_on(dr.Mesh({"x": 4}, [f"{t}GPU:{i}" for t in tasks for i in range(2)]))
    assert {dtype for _, dtype, _ in found} <= set(NCCL_DTYPES)
    assert {(op, hint) for op, _, hint in found} == {
        ("CollectiveReduceV2", "nccl"),
        ("CollectiveReduceScatterV2", "nccl"),
        ("CollectiveGatherV2", "nccl"),
        ("CollectiveAllToAllV2", "ring"),
    }


@pytest.mark.parametrize(
    ("parts_of_each_card", "gpus", "hint"),
    [([4], [0, 1, 2, 3], "ring"), ([2, 2], [0, 1], "ring"), ([2, 0], [1, 2], "nccl")],
)
def test_logical_gpus_of_one_card_avoid_nccl(monkeypatch, parts_of_each_card, gpus, hint):
    cards = list(range(len(parts_of_each_card)))
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: cards)
    monkeypatch.setattr(
        tf.config,
        "get_logical_device_configuration",
        lambda card: [tf.config.LogicalDeviceConfiguration(64)] * parts_of_each_card[card] or None,
    )
    found = collectives_on(dr.Mesh({"x": len(gpus)}, [f"GPU:{index}" for index in gpus]))
    assert {hint for _, _, hint in found} == {hint}
    assert {dtype for _, dtype, _ in found} <= set(NCCL_DTYPES)
    assert any(op == "CollectiveReduceScatterV2" for op, _, _ in found) == (hint == "nccl")
