import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.graph_defs import Handwritten, named, of_type, text
from tests.oracle import T, compare, layout

MESH = dr.Mesh.abstract({"x": 16})
VARIABLE = "DTENSOR_REDUCE_IN_BFLOAT16_MAX_GROUP_SIZE"


def reduction(op="DTensorAllReduce", groups=(1, 16), dtype=tf.bfloat16, reduce_op="Add"):
    g = Handwritten()
    inputs = [g.placeholder("x", [16, 4], dtype)]
    if groups is None:
        inputs.append(g.placeholder("groups", [1, 16], tf.int32))
    else:
        inputs.append(g.const("groups", np.arange(16, dtype=np.int32).reshape(groups)))
    inputs += [g.const("dim", np.int32(0))] if op == "DTensorReduceScatter" else []
    attributes = {"reduce_op": reduce_op, "device_type": "CPU", "_layout": (layout("x-", MESH),)}
    g.op("y", op, *inputs, T=dtype, **attributes)
    return g.graph_def


def widened(graph_def, **options):
    return dr.grappler_like.rewrite(
        graph_def, ["mixed_precision_reduce"], outputs=["y"], config=dr.Config(**options)
    )


@pytest.mark.parametrize("op", ["DTensorAllReduce", "DTensorReduceScatter"])
def test_a_large_group_adds_in_float32_and_keeps_its_layout(op):
    out = widened(reduction(op))
    (total,), down = of_type(out, op), named(out, "y")
    up = named(out, total.input[0])
    assert (up.op, up.input, down.op, down.input) == ("Cast", ["x"], "Cast", [total.name])
    assert up.attr["DstT"].type == total.attr["T"].type == tf.float32
    assert down.attr["DstT"].type == tf.bfloat16
    assert text(total, "_layout") == text(down, "_layout") == layout("x-", MESH).to_string()
    with tf.Graph().as_default():
        tf.graph_util.import_graph_def(out)


@pytest.mark.parametrize(
    "other", [{"groups": (2, 8)}, {"dtype": tf.float32}, {"reduce_op": "Max"}, {"reduce_op": "Mul"}]
)
def test_small_groups_other_dtypes_and_other_reductions_are_untouched(other):
    assert widened(reduction(**other)) == reduction(**other)


def test_the_limit_comes_from_the_config_or_else_the_environment(monkeypatch):
    assert dr.Config().bf16_max_group_size == 8
    monkeypatch.setenv(VARIABLE, "4")
    assert of_type(widened(reduction(groups=(2, 8))), "Cast")
    assert not of_type(widened(reduction(), bf16_max_group_size=16), "Cast")
    monkeypatch.setenv(VARIABLE, "many")
    with pytest.raises(ValueError, match=VARIABLE):
        dr.Config()


@pytest.mark.parametrize(("groups", "cause"), [(None, "not constant"), ((16,), "rank 1")])
def test_groups_must_be_a_constant_table(groups, cause):
    with pytest.raises(ValueError, match=f"DTensorAllReduce 'y' .*{cause}"):
        widened(reduction(groups=groups))


@pytest.mark.parametrize(("devices", "dtype"), [(8, tf.bfloat16), (16, tf.float32)])
@pytest.mark.parametrize(("out", "kind"), [("--", "all_reduce"), ("x-", "reduce_scatter")])
def test_a_contraction_is_subject_to_the_pass_by_default(devices, dtype, out, kind):
    mesh = dr.Mesh.abstract({"x": devices})
    product = dr.function(lambda a, b: dr.relayout(a @ b, layout(out, mesh)))
    specs = [
        dr.TensorSpec([32, 512], tf.bfloat16, layout("-x", mesh)),
        dr.TensorSpec([512, 32], tf.bfloat16, layout("x-", mesh)),
    ]
    assert [(c.kind, c.dtype) for c in product.lower(*specs).collectives] == [(kind, dtype)]


@pytest.mark.parametrize(("limit", "kind"), [(16, "reduce_scatter"), (8, "all_gather")])
def test_the_planner_gathers_an_operand_where_a_widened_sum_would_move_more(limit, kind):
    mesh, config = dr.Mesh.abstract({"x": 16}), dr.Config(bf16_max_group_size=limit)
    product = dr.function(lambda a, b: dr.relayout(a @ b, layout("x-", mesh)), config=config)
    specs = [dr.TensorSpec([32, 32], tf.bfloat16, layout(s, mesh)) for s in ("-x", "x-")]
    assert product.lower(*specs).collectives[-1].kind == kind


@pytest.mark.parametrize("reduce", [tf.reduce_sum, tf.reduce_mean])
def test_sums_and_means_keep_float32_partial_sums_in_any_group(reduce, config):
    x = T((64, 4), "x-", "bfloat16")
    program = compare(lambda v: reduce(v, 0), x, mesh={"x": 2}, config=config, tol=1e-2)
    assert [c.dtype for c in program.collectives] == [tf.float32]


def test_on_sixteen_devices_the_pass_lowers_the_error_against_float64(config):
    mesh = dr.Mesh({"x": 16})
    terms = np.random.default_rng(0).uniform(1, 2, (256, 16)).astype(tf.bfloat16.as_numpy_dtype)
    a = dr.shard(terms, layout("-x", mesh))
    ones = dr.shard(tf.ones([16, 1], tf.bfloat16), layout("x-", mesh))
    exact = terms.astype(np.float64).sum(1, keepdims=True)

    def error(limit):
        options = dataclasses.replace(config, bf16_max_group_size=limit)
        total = dr.function(tf.matmul, config=options)(a, ones).numpy().astype(np.float64)
        return np.abs(total / exact - 1)

    with_pass, without = error(8), error(16)
    assert with_pass.max() <= 2**-8, "only the result is rounded"
    assert without.mean() > 1.5 * with_pass.mean()
