import dataclasses

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import T, compare, kinds, layout
from tf_dtensor_rewrite.grappler_like.schedule.schedule import Schedule, verify_schedule

GPUS = dr.Mesh({"x": 4}, [f"GPU:{index}" for index in range(4)])
REDUCTIONS = ("CollectiveReduceV2", "CollectiveReduceScatterV2")


def step(x, *weights):
    with tf.GradientTape() as tape:
        tape.watch(weights)
        for weight in weights:
            x = tf.tanh(x @ tf.cast(weight, x.dtype) / 8)
        loss = tf.reduce_sum(x * x)
    return [w - 0.1 * g for w, g in zip(weights, tape.gradient(loss, weights))]


def lower(mesh, depth, width, spec, dtype=tf.float32):
    x = dr.TensorSpec([4096, width], dtype, layout("x-", mesh))
    weight = dr.TensorSpec([width, width], tf.float32, layout(spec, mesh))
    return dr.function(step, config=dr.Config(fuse=False)).lower(x, *[weight] * depth)


def waits_on_first_gpu(program, ops, awaited):
    """For each such op of the lowered graph, how many of some others must run before it."""
    nodes = {node.name: node for node in program.graph_def.node}

    def ancestors(node):
        found, stack = set(), [node]
        while stack:
            names = {name.lstrip("^").split(":")[0] for name in stack.pop().input} - found
            found |= names
            stack += [nodes[name] for name in names]
        return found

    own = [node for node in nodes.values() if node.device.endswith("GPU:0")]
    counted = {node.name for node in own if node.op in awaited}
    return sorted(len(ancestors(node) & counted) for node in own if node.op in ops)


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16])
def test_fsdp_holds_a_few_whole_layers_however_deep_the_model(dtype):
    mesh, width = dr.Mesh.abstract({"x": 64}), 1024
    shallow, deep = (lower(mesh, depth, width, "x-", dtype) for depth in (16, 32))
    weight, block, activation = 4 * width * width, 4 * width * width // 64, 4 * 64 * width
    growth = (deep.peak_bytes_per_device - shallow.peak_bytes_per_device) / 16
    assert growth <= 2 * block + activation
    assert deep.peak_bytes_per_device < 30e6 < 8 * weight


@pytest.mark.parametrize("spec", ["--", "x-"])
def test_on_gpus_a_reduction_starts_when_its_gradient_is_made(spec):
    waits = waits_on_first_gpu(lower(GPUS, 8, 512, spec), REDUCTIONS, ["MatMul"])
    # The forward pass has 8 products, and each layer's backward pass 2.
    assert len(waits) == 8 and all(count <= 8 + 2 * (i + 1) for i, count in enumerate(waits))


def test_a_weight_is_gathered_one_layer_ahead_and_no_earlier():
    program = lower(GPUS, 8, 512, "x-")
    ops = [node for node in program.graph.nodes if node.op in ("DTensorAllGather", "MatMul")]
    assert [node.op for node in ops[:5]] == ["DTensorAllGather"] * 2 + ["MatMul"] + [
        "DTensorAllGather",
        "MatMul",
    ]
    waits = waits_on_first_gpu(program, ["CollectiveGatherV2"], ["Tanh"])
    assert [count for count in waits if count] == [1, 2, 3, 4, 5, 6, 8, 8, 8, 8]


def test_the_backward_pass_cannot_run_ahead_of_its_reduce_scatters():
    waits = waits_on_first_gpu(lower(GPUS, 8, 512, "x-"), ["MatMul"], REDUCTIONS)
    assert waits[-1] >= 6  # The last gradient may overlap only with the reduction before it.


def test_the_gradient_of_a_small_weight_cannot_keep_large_activations_until_the_end():
    x = dr.TensorSpec([1 << 18, 32], tf.float32, layout("x-", GPUS))
    program = dr.function(step).lower(
        x, *[dr.TensorSpec([32, 32], tf.float32, layout("--", GPUS))] * 4
    )
    # Each product waits for all those before it, the four that make 4 kB included.
    assert waits_on_first_gpu(program, ["MatMul"], ["MatMul"]) == list(range(11))


def test_a_hundred_small_layers_take_a_few_collectives():
    program = lower(dr.Mesh.abstract({"x": 2}), 100, 128, "x-")
    assert len(program.collectives) <= 20
    assert max(c.bytes for c in program.collectives) <= program.bytes_per_device / 8


@pytest.mark.parametrize("width", [66, 256])
def test_scheduled_steps_give_the_unsharded_answer(config, width):
    weights = [T((width, width), "x-")] * 20
    program = compare(
        step, T((4 * width, width), "x-", value=0.01), *weights, config=config, tol=2e-2
    )
    assert set(kinds(program)) == {"all_gather", "reduce_scatter"}


def test_a_gather_is_not_moved_above_a_write_to_its_variable():
    def update_then_use(x, *weights):
        for weight in weights:
            weight.assign(weight * tf.reduce_mean(tf.abs(x)))
            x = tf.tanh(x @ weight / 8)
        return x

    weights = [T((64, 64), "x-", variable=True)] * 6
    compare(update_then_use, T((512, 64), "x-"), *weights, config=dr.Config(collectives="raw_ops"))


def test_the_verifier_refuses_an_op_before_its_operand():
    graph = lower(dr.Mesh.abstract({"x": 2}), 2, 8, "x-").graph
    verify_schedule(Schedule(graph, {}, {}))
    with pytest.raises(AssertionError, match="out of order"):
        verify_schedule(Schedule(dataclasses.replace(graph, nodes=graph.nodes[::-1]), {}, {}))
