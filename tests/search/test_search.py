import re

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.search import models

X4, X2Y2 = {"x": 4}, {"x": 2, "y": 2}


def specs(layouts):
    return {name: layout.specs for name, layout in layouts.items()}


def plan_of(model, axes, **options):
    return dr.auto_plan(model.step, *model.specs, mesh=dr.Mesh(axes), **options)


def test_a_large_batch_with_small_weights_is_data_parallel():
    (weights, _), x, y = plan_of(models.mlp(4096, 32, 64), X2Y2).arguments
    assert specs(weights) == {"up0": (None, None), "down0": (None, None)}
    assert x.specs == y.specs == (("x", "y"), None)


def test_large_weights_with_a_small_batch_get_megatrons_layout_at_its_closed_form_cost():
    batch, width, hidden, devices = 8, 1024, 8192, 4
    model, hardware = models.mlp(batch, width, hidden), dr.Hardware(flops_per_byte=0)
    mesh = dr.Mesh.abstract({"x": devices})
    plan = dr.auto_plan(model.step, *model.specs, mesh=mesh, hardware=hardware)
    assert specs(plan.arguments[0][0]) == {"up0": (None, "x"), "down0": ("x", None)}

    program, weights = plan.program, 2 * width * hidden // devices
    assert program.bytes_per_device == 2 * (devices - 1) / devices * 4 * batch * width
    # Five products, as the input needs no gradient, and four operations to update a weight.
    assert program.flops_per_device == pytest.approx((5 * batch + 4) * weights, rel=0.01)
    # Weights and momenta, old and new. Each step is made in the buffer of its new weight.
    assert program.peak_bytes_per_device == pytest.approx(4 * 4 * weights, rel=0.01)
    transfer = program.bytes_per_device / hardware.bandwidth + hardware.latency
    assert plan.seconds == pytest.approx(program.flops_per_device / hardware.flops + transfer)


def test_tight_memory_shards_the_state_and_too_tight_names_the_least():
    model = models.mlp(2048, 256, 256, pairs=4)
    roomy = plan_of(model, X4)
    assert not any(layout.axes for layout in tf.nest.flatten(roomy.arguments[0]))
    with pytest.raises(dr.LayoutError, match="least memory") as refusal:
        plan_of(model, X4, memory_limit=1000)
    least = int(re.search(r"found is (\d+) bytes", str(refusal.value))[1])
    assert least < 0.8 * roomy.program.peak_bytes_per_device
    tight = plan_of(model, X4, memory_limit=least).arguments
    assert all(layout.axes for layout in tf.nest.flatten(tight[0]))
    assert model.lower(tight).peak_bytes_per_device <= least


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(models.transformer(8, 32, 128, layers=1), id="transformer"),
        pytest.param(models.experts(8, 64, 64), id="experts"),
        pytest.param(models.convnet(16, 16, 16), id="convnet"),
        pytest.param(models.recommender(512, 4096, 32), id="recommender"),
    ],
)
def test_the_plan_is_no_slower_than_those_by_hand_and_runs_with_its_state_in_place(model):
    plan, hardware = plan_of(model, X2Y2), dr.Hardware()
    by_hand = [hardware.seconds(model.lower(k)) for k in model.by_hand(plan.mesh).values()]
    assert plan.seconds == hardware.seconds(model.lower(plan.arguments))
    assert plan.seconds <= min(by_hand) * (1 + 1e-9)

    values = model.values()
    got = model.function(*tf.nest.map_structure(dr.shard, values, plan.arguments))
    want = tf.function(model.step)(*values)
    for mine, theirs in zip(tf.nest.flatten(got), tf.nest.flatten(want), strict=True):
        np.testing.assert_allclose(mine.numpy(), theirs, rtol=1e-4, atol=1e-6)
    assert tf.nest.map_structure(lambda value: value.layout, got[0]) == plan.arguments[0]


@pytest.mark.parametrize(("slow", "fast"), ["xy", "yx"])
def test_the_slow_axis_gets_the_light_traffic(slow, fast):
    hardware = dr.Hardware(bandwidth={slow: 1e8, fast: 1e11})
    program = plan_of(models.mlp(512, 256, 1024), X2Y2, hardware=hardware).program
    over = {a: sum(c.bytes for c in program.collectives if a in c.axes) for a in (slow, fast)}
    assert over[slow] < over[fast]


def test_pins_are_kept_and_the_structure_is_the_arguments():
    mesh = dr.Mesh(X4)
    rows = dr.Layout(["x", None], mesh)

    def forward(x, weights, scale, ragged):
        return x @ weights["pinned"] @ weights["free"] * scale, ragged.flat_values

    weights = {"pinned": dr.TensorSpec([512, 512], tf.float32, rows)}
    weights["free"] = tf.Variable(tf.zeros([512, 2048]))
    args = np.ones((2, 512), "float32"), weights, 2.0, tf.ragged.constant([[1], []])
    _, chosen, *others = dr.auto_layouts(forward, *args, mesh=mesh)
    assert chosen["pinned"] == rows and chosen["free"].axes == ("x",) and others == [None, None]


def test_captured_variables_are_chosen_by_auto_plan_and_left_by_auto_layouts():
    w, mesh = tf.Variable(tf.zeros([512, 2048]), name="w"), dr.Mesh(X4)
    options, x = {"mesh": mesh, "memory_limit": 2e6}, tf.TensorSpec([2, 512])
    plan = dr.auto_plan(lambda x: x @ w, x, **options)
    assert plan.variables[0][0] is w and plan.to_keras() == {"^w": [None, "x"]}
    assert plan.to_flags() == "--mesh=x=4\n--layout=w=,x\n"
    with pytest.raises(dr.LayoutError, match="least memory"):
        dr.auto_layouts(lambda x: x @ w, x, **options)


def test_the_search_sees_into_loops_and_branches():
    def recur(h, w):
        for _ in tf.range(8):
            h = tf.tanh(h @ w)
        return h if tf.reduce_sum(h) > 0 else -h

    h, w = tf.TensorSpec([1, 2048]), tf.TensorSpec([2048, 2048])
    assert dr.auto_layouts(recur, h, w, mesh=dr.Mesh(X4))[1].axes == ("x",)


@pytest.mark.parametrize("limit", [0, -1, "16GB", float("nan")])
def test_a_limit_that_is_no_number_of_bytes_is_refused(limit):
    with pytest.raises(ValueError, match="memory_limit"):
        dr.auto_layouts(tf.abs, tf.ones(4), mesh=dr.Mesh(X4), memory_limit=limit)
