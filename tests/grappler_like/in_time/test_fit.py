import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import XY, T, compare, grad, kinds
from tf_dtensor_rewrite.graph.ops import RECOMPUTED
from tf_dtensor_rewrite.grappler_like.in_time.fit import fit_by_microbatches
from tf_dtensor_rewrite.grappler_like.in_time.segments import choose_cuts

LAYERS = 8
X, W = T((512, 16), "x-"), T((16, 16))


def deep(x, w, after_layer=lambda x: x):
    for _ in range(LAYERS):
        x = after_layer(x + 0.1 * tf.nn.gelu(tf.tanh(x @ w * 0.2) @ w * 0.2))
    return x * 0.1


def plan(fn, *inputs, limit=None, mesh=XY):
    placed = [each.sharded(dr.Mesh(mesh)) for each in inputs]
    return dr.function(fn, config=dr.Config(memory_limit=limit)).lower(*placed)


def limited(share, fn, *inputs, mesh=XY, **options):
    """Checks a function under a limit that is a share of what it takes without one."""
    limit = share * plan(fn, *inputs, mesh=mesh).peak_bytes_per_device
    config = dr.Config(memory_limit=limit, **options)
    program = compare(fn, *inputs, mesh=mesh, config=config, tol=1e-3)
    assert program.peak_bytes_per_device <= limit
    return program


def test_a_limit_that_is_met_anyway_changes_nothing():
    assert not limited(1, grad(deep), X, W).recomputed


def test_a_tighter_limit_recomputes_more_and_products_last(config):
    options = {"mesh": {"x": 4}, "collectives": config.collectives}
    loose, tight = (limited(share, grad(deep), X, W, **options) for share in (0.8, 0.35))
    assert loose.recomputed
    assert "MatMul" not in {each.origin.op for each in loose.recomputed}
    assert "MatMul" in {each.origin.op for each in tight.recomputed}
    assert tight.flops_per_device < 1.4 * plan(grad(deep), X, W, mesh={"x": 4}).flops_per_device


def test_a_recomputed_op_cannot_start_before_the_backward_pass():
    nodes = limited(0.4, grad(deep), X, W).graph.nodes
    copies = {node for node in nodes if RECOMPUTED in node.attrs}
    assert copies
    for node in copies:
        assert node.controls or any(
            v.node in copies or v.node.controls for v in node.inputs if v.node
        )


def test_an_activation_that_several_devices_hold_is_kept_in_parts():
    def chain(x, w):
        for _ in range(2 * LAYERS):
            x = tf.tanh(x @ w * 0.1)
        return x

    inputs = T((512, 128), "x-"), T((128, 128))
    assert kinds(plan(grad(chain), *inputs)) == ["all_reduce"]
    assert "all_gather" in kinds(limited(0.8, grad(chain), *inputs))


def test_the_gradients_of_replicated_weights_wait_for_their_updates_in_parts(config):
    def step(x, *weights):
        with tf.GradientTape() as tape:
            for w in weights:
                x = tf.tanh(x @ w * 0.05)
        for w, gradient in zip(weights, tape.gradient(x, weights)):
            w.assign_sub(0.1 * gradient)
        return x

    inputs = T((8, 384), "x-"), *[T((384, 384), variable=True)] * LAYERS
    program = limited(0.85, step, *inputs, mesh={"x": 4}, collectives=config.collectives)
    assert set(kinds(program)) == {"reduce_scatter", "all_gather"}
    assert program.bytes_per_device == plan(step, *inputs, mesh={"x": 4}).bytes_per_device
    assert not program.recomputed


def test_no_effect_and_no_draw_is_repeated():
    calls = []

    def noisy(x):
        tf.py_function(lambda: calls.append(1), [], [])
        return tf.nn.dropout(x, 0.5)

    def step(x, w):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = deep(x, w * 0, noisy)  # Each item is only scaled, so its gradient is y / x.
        return y, tape.gradient(y, x) * x

    limit = 0.6 * plan(step, X, W).peak_bytes_per_device
    mesh = dr.Mesh(XY)
    partitioned = dr.function(step, config=dr.Config(memory_limit=limit))
    y, from_gradient = partitioned(X.sharded(mesh), W.sharded(mesh))
    np.testing.assert_allclose(y.numpy(), from_gradient.numpy(), rtol=1e-5)
    assert len(calls) == LAYERS


def test_a_weight_that_is_written_during_the_step_is_recomputed_from_its_old_value():
    def step(x, w):
        return grad(lambda x: deep(x, w, lambda y: (w.assign(w * 0.9), y)[1]))(x)

    assert limited(0.5, step, X, T((16, 16), variable=True)).recomputed


def test_layers_under_recompute_grad_stay_recomputed():
    def by_hand(x, w):
        for _ in range(4):
            x = tf.recompute_grad(lambda x, w: deep(x, w) * 10)(x, w)
        return x * 0.01

    whole = plan(grad(lambda x, w: deep(deep(deep(deep(x, w), w), w), w)), X, W)
    assert limited(1, grad(by_hand), X, W).peak_bytes_per_device < whole.peak_bytes_per_device / 3


def test_each_of_two_passes_in_one_step_is_recomputed():
    def twice(x, w):
        return grad(deep)(x, w - 1e-3 * grad(deep)(x, w)[1])

    assert limited(0.5, twice, X, W).recomputed


def test_the_body_of_a_training_loop_is_recomputed_too():
    def train(x, w):
        for _ in tf.range(2):
            w -= 1e-3 * grad(deep)(x, w)[1]
        return w

    assert limited(0.5, tf.function(train), X, W).recomputed


def test_a_limit_that_cannot_be_met_gives_the_least_memory_and_the_largest_tensors():
    with pytest.raises(dr.MemoryLimitError, match=r"least memory found is \d+ bytes") as refusal:
        plan(grad(deep), X, W, limit=1000)
    assert "float32[256, 16]" in str(refusal.value)
    least = refusal.value.least_bytes
    assert plan(grad(deep), X, W, limit=least).peak_bytes_per_device <= least


@pytest.mark.parametrize("limit", [10, 150, 300, 600])
def test_the_least_memory_of_a_refusal_is_a_limit_that_micro_batches_meet(limit):
    peaks = {1: 1000, 2: 995, 4: 640, 8: 700, 16: 650, 64: 680}

    def fit(limit):
        def partition(count):
            if (peak := peaks.get(count, 800)) > limit:
                raise dr.MemoryLimitError("", peak)
            return peak

        return fit_by_microbatches(partition, limit)

    with pytest.raises(dr.MemoryLimitError) as refusal:
        fit(limit)
    assert fit(refusal.value.least_bytes) <= refusal.value.least_bytes


def test_cuts_balance_what_is_kept_against_the_largest_segment():
    cuts = choose_cuts(widths=[1, 9, 9, 9] * 16, saved=[1] * 64)
    assert cuts == list(range(0, 64, 8))


def test_the_search_recomputes_when_no_layouts_fit_by_themselves():
    mesh, inputs = dr.Mesh.abstract({"x": 2}), (tf.TensorSpec([512, 16]), tf.TensorSpec([16, 16]))
    limit = 0.4 * dr.auto_plan(grad(deep), *inputs, mesh=mesh).program.peak_bytes_per_device
    found = dr.auto_plan(grad(deep), *inputs, mesh=mesh, config=dr.Config(memory_limit=limit))
    assert found.program.peak_bytes_per_device <= limit
    assert found.program.recomputed
