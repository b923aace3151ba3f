"""Functions with jit_compile=True on GPUs: counted on the lowered graph, and run on CPUs."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, XY, T, compare, grad, layout
from tf_dtensor_rewrite.tf_private import MUST_COMPILE

pytestmark = pytest.mark.skipif(
    not tf.test.is_built_with_gpu_support(), reason="this TensorFlow registers no GPU kernels"
)

RAW_OPS = dr.Config(collectives="raw_ops")


def compiled(fn):
    return tf.function(fn, jit_compile=True, autograph=False)


def gpus(count):
    return dr.Mesh({"x": count}, [f"GPU:{index}" for index in range(count)])


def finished(fn, *inputs, mesh, fuse=True):
    """The nodes that the first device runs, without its constants."""
    graphs = []
    config = dr.Config(
        collectives="raw_ops", fuse=fuse, after_pass=lambda name, graph: graphs.append(graph)
    )
    arguments = [
        t.sharded(mesh) if t.variable else dr.TensorSpec(t.shape, t.dtype, layout(t.spec, mesh))
        for t in inputs
    ]
    assert dr.function(fn, config=config).lower(*arguments).graph_def
    return [n for n in graphs[-1].nodes if n.device == mesh.devices[0] and n.op != "Const"]


def is_compiled(node):
    return bool(node.regions and node.regions[0].attrs.get(MUST_COMPILE))


def ops_in(node):
    return [inner.op for region in node.regions for inner in region.walk()]


def ancestors(node):
    found, stack = set(), [node]
    while stack:
        new = set(stack.pop().needs) - found
        found |= new
        stack += new
    return found


def gelu_layer(x, w):
    return tf.nn.gelu(x @ w, True) * 2 + x


def adam_step(x, *state):
    weights, moments = state[: len(state) // 2], state[len(state) // 2 :]
    with tf.GradientTape() as tape:
        for w in weights:
            x = tf.tanh(x @ w / 8)
        loss = tf.reduce_mean(x * x)
    for w, m, g in zip(weights, moments, tape.gradient(loss, weights)):
        m.assign(0.9 * m + 0.1 * g)
        w.assign_sub(m / (tf.abs(m) + 1))
    return loss


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_a_function_without_collectives_is_one_call_in_every_dtype(dtype):
    inputs = T((8, 4), "x-", dtype), T((4, 4), "--", dtype)
    (call,) = finished(compiled(gelu_layer), *inputs, mesh=gpus(4))
    assert is_compiled(call) and "MatMul" in ops_in(call)


def test_nothing_is_compiled_unless_the_user_asks():
    inputs = T((8192, 1024), "x-"), T((1024, 1024), "--")
    assert not any(map(is_compiled, finished(gelu_layer, *inputs, mesh=gpus(4))))
    nodes = finished(compiled(gelu_layer), *inputs, mesh=gpus(4), fuse=False)
    assert not any(map(is_compiled, nodes))


def test_only_the_inner_function_is_compiled():
    def outer(x, w):
        return tf.sin(compiled(gelu_layer)(tf.cos(x), w))

    nodes = finished(outer, T((8, 4), "x-"), T((4, 4), "--"), mesh=gpus(4))
    assert [is_compiled(node) or node.op for node in nodes] == ["Cos", True, "Sin"]


def test_an_op_that_only_xla_runs_on_a_gpu_stays_there():
    (call,) = finished(
        compiled(lambda x: tf.math.digamma(x) + x), T((8,), "x", "bfloat16"), mesh=gpus(4)
    )
    assert "Digamma" in ops_in(call)


def test_on_one_device_a_step_is_one_call_that_updates_in_place(cpus_as_gpus):
    inputs = T((8, 6), "x-"), *[T((6, 6), "--", variable=True)] * 4
    (call,) = finished(compiled(adam_step), *inputs, mesh=dr.Mesh({"x": 1}))
    assert ops_in(call).count("ReadVariableOp") == 4 and len(call.outputs) == 1
    compare(compiled(adam_step), *inputs, mesh={"x": 1}, config=RAW_OPS)


@pytest.mark.parametrize("spec", ["--", "x-", "-x"])
def test_each_variable_is_read_and_updated_in_one_call(cpus_as_gpus, spec):
    inputs = T((8, 128), "x-"), *[T((128, 128), spec, variable=True)] * 12
    nodes = finished(compiled(adam_step), *inputs, mesh=dr.Mesh(X4))
    assert not [node for node in nodes if node.op.startswith("Assign")]
    for function in (node.regions[0] for node in nodes if is_compiled(node)):
        reads = {n.inputs[0] for n in function.nodes if n.op == "ReadVariableOp"}
        assigned = {n.inputs[0] for n in function.nodes if n.op == "AssignVariableOp"}
        assert assigned <= reads
    compare(compiled(adam_step), *inputs, config=RAW_OPS)


def test_a_call_does_not_copy_what_it_only_hands_on():
    def fn(x, y):
        return tf.sin(x), tf.reshape(y, [8, 2, 2])

    nodes = finished(compiled(fn), T((8, 4), "x-"), T((8, 4), "x-"), mesh=gpus(4))
    assert [ops_in(node) or node.op for node in nodes] == [["Sin"], "Reshape"]


@pytest.mark.parametrize("spec", ["--", "x-"])
def test_the_casts_and_cuts_around_nccl_are_compiled_too(spec):
    mesh = gpus(4)

    def step(x, *weights):
        gradients = grad(lambda x, u, v: gelu_layer(gelu_layer(x, u), v))(x, *weights)[1:]
        return [w - dr.relayout(g, layout(spec, mesh)) for w, g in zip(weights, gradients)]

    weights = [T((1024, 1024), spec, "bfloat16")] * 2
    nodes = finished(compiled(step), T((16384, 1024), "x-", "bfloat16"), *weights, mesh=mesh)
    outside = {node.op for node in nodes if not is_compiled(node)}
    assert {op for op in outside if not op.startswith("Collective")} <= {"Bitcast", "Reshape"}
    assert outside


def test_repeated_layers_share_one_function():
    def layers(x, *weights):
        for up, down in zip(weights[::2], weights[1::2]):
            x = x + tf.nn.relu(x @ up) @ down
        return x

    weights = [T((8, 16), "-x"), T((16, 8), "x-")] * 8
    calls = list(
        filter(is_compiled, finished(compiled(layers), T((4, 8), "--"), *weights, mesh=gpus(4)))
    )
    assert len(calls) == 9 and len({call.regions[0] for call in calls}) == 3


def test_a_call_does_not_wait_for_a_collective_that_its_own_does_not_need():
    mesh = gpus(4)

    def chain(x, w):
        sums = []
        for _ in range(3):
            x = tf.tanh(x @ w)
            gram = tf.matmul(x, x, transpose_a=True)
            sums.append(tf.sin(dr.relayout(gram, layout("--", mesh))))
        return sums

    nodes = finished(compiled(chain), T((4096, 2048), "x-"), T((2048, 2048), "--"), mesh=mesh)
    reductions = [node for node in nodes if node.op == "CollectiveReduceV2"]
    *products, last = filter(is_compiled, nodes)
    assert len(reductions) == len(products) == 3 and ops_in(last) == ["Sin"] * 3
    for index, (call, reduction) in enumerate(zip(products, reductions)):
        assert ancestors(call).isdisjoint(reductions)
        assert ancestors(reduction) & set(nodes) == {*products[: index + 1], *reductions[:index]}


def loop(x, w):
    def body(_, h):
        return 0, tf.tanh(h @ w / 4)

    return tf.while_loop(lambda *_: True, body, (0, x), maximum_iterations=3)[1]


def branch(x, w):
    return tf.cond(tf.reduce_sum(w) > 0, lambda: tf.sin(x @ w), lambda: tf.cos(x) * x)


@pytest.mark.parametrize("fn", [loop, branch])
def test_on_one_device_control_flow_is_compiled_whole(fn):
    (call,) = finished(compiled(grad(fn)), T((8, 6), "x-"), T((6, 6), "--"), mesh=gpus(1))
    assert is_compiled(call)


def rows(x, w):
    return tf.map_fn(lambda row: tf.tanh(tf.linalg.matvec(w, row)) * row, x)


def scan(x, w):
    return tf.scan(lambda state, row: tf.tanh(tf.linalg.matvec(w, state) + row), x, x[0])


@pytest.mark.parametrize("fn", [loop, branch, rows, scan])
@pytest.mark.parametrize("spec", ["--", "y-"])
@pytest.mark.parametrize("mesh", [{"x": 1, "y": 1}, XY])
def test_control_flow_and_its_gradient_keep_their_values(cpus_as_gpus, fn, spec, mesh):
    compare(compiled(grad(fn)), T((7, 6), "x-"), T((6, 6), spec), mesh=mesh, config=RAW_OPS)


def test_a_tensor_list_stays_out_of_xla_if_it_would_cross_a_collective(cpus_as_gpus):
    def stacked(x):
        items = tf.TensorArray(x.dtype, 2, element_shape=x.shape).write(0, x * 2)
        return items.write(1, x - tf.reduce_max(x)).stack()

    compare(compiled(stacked), T((8, 6), "x-"), config=RAW_OPS)


def test_random_numbers_shapes_from_data_and_transfers_keep_their_values(cpus_as_gpus):
    def fn(x, seed, rows):
        x = x + tf.random.stateless_normal(x.shape, seed)
        x = tf.tensor_scatter_nd_add(x[::-1] * 2, rows[:, None], tf.ones([3, 6]))
        return x[1:] - x[:-1], tf.reduce_sum(tf.boolean_mask(x, x > 0))

    seed, rows = T((2,), dtype="int32", value=[3, 11]), T((3,), dtype="int32", high=7)
    compare(compiled(fn), T((7, 6), "xy"), seed, rows, mesh=XY, config=RAW_OPS)


def test_a_value_from_before_a_write_is_not_read_after_it(cpus_as_gpus):
    def fn(v, x):
        old = v.read_value()
        v.assign(old * 2 + 1)
        total = tf.reduce_max(x * v)
        v.scatter_nd_add([[1]], np.ones(1, np.float32))
        return old + total, v * total

    compare(compiled(fn), T((8,), "x", variable=True), T((8,), "x"), config=RAW_OPS)
