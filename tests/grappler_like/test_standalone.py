import pathlib

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.graph_defs import Handwritten, op_counts, run, traced
from tests.oracle import T, compare, layout
from tf_dtensor_rewrite.graph.exporter import export_graph
from tf_dtensor_rewrite.graph.importer import import_graph
from tf_dtensor_rewrite.grappler_like import PASSES, pipeline, rewrite

MESH = dr.Mesh({"x": 2})
OTHER = dr.Mesh({"y": 3}, ["CPU:1", "CPU:2", "CPU:3"])
X = np.arange(20, dtype=np.float32).reshape(5, 4) / 8
LOCAL = dr.Config(collectives="local")


def gram(x):
    x = dr.relayout(x, layout("x-", MESH))
    x = tf.while_loop(lambda i, _: i < 2, lambda i, v: (i + 1, tf.tanh(v)), [0, x])[1]
    moved = dr.copy_to_mesh(tf.matmul(x, x, transpose_a=True), layout("y-", OTHER))
    return dr.relayout(moved + 1.0, layout("--", OTHER))


@pytest.mark.parametrize(
    "name", ["inline_calls", "fold_constants", "prune", "order_effects", "fuse"]
)
def test_a_pass_alone_gives_a_graph_that_stock_tensorflow_runs(name):
    graph_def, outputs = traced(gram, X)
    out = rewrite(graph_def, [name], outputs=outputs)
    np.testing.assert_allclose(run(out, outputs, x=X), run(graph_def, outputs, x=X), rtol=1e-6)


@pytest.mark.parametrize("one_by_one", [False, True])
def test_the_pipeline_can_pass_through_a_graph_def_at_every_stage(one_by_one):
    graph_def, outputs = traced(gram, X)
    names = [*pipeline.SIMPLIFY, *pipeline.PARTITION, "lower_collectives"]
    out = graph_def
    for step in [[name] for name in names] if one_by_one else [names]:
        out = rewrite(out, step, outputs=outputs, config=LOCAL)
    assert op_counts(out)["Send"] >= 1
    want = run(graph_def, outputs, x=X)
    np.testing.assert_allclose(run(out, ["output_0"], x=X), want, rtol=1e-6)


def test_effects_keep_their_order_through_a_flattened_graph():
    def count(x):
        v = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=x.shape, shared_name="v")
        tf.raw_ops.AssignVariableOp(resource=v, value=x)
        tf.raw_ops.AssignAddVariableOp(resource=v, value=x)
        return tf.raw_ops.ReadVariableOp(resource=v, dtype=tf.float32)

    graph_def, outputs = traced(count, X)
    for name in pipeline.SIMPLIFY:
        graph_def = rewrite(graph_def, [name], outputs=outputs)
    np.testing.assert_array_equal(run(graph_def, outputs, x=X)[0], 2 * X)


def test_after_pass_sees_every_stage_and_each_survives_export(config):
    seen = []

    def round_trip(name, graph):
        seen.append(name)
        outputs = [f"output_{index}" for index in range(len(graph.results))]
        again = import_graph(export_graph(graph), outputs, prune=False)
        ops = [
            [n.op for n in g.walk() if n.op not in ("Placeholder", "Identity")]
            for g in (graph, again)
        ]
        assert sorted(ops[0]) == sorted(ops[1])
        assert [(v.shape, v.layout) for v in again.results] == [
            (v.shape, v.layout) for v in graph.results
        ]

    options = dr.Config(collectives=config.collectives, after_pass=round_trip)
    compare(gram, T((5, 4), "-x"), mesh=MESH, config=options)
    assert {*pipeline.PARTITION, "lower_collectives", "fuse"} <= set(seen) <= set(PASSES)


def test_the_input_is_left_as_it_was():
    graph_def, outputs = traced(gram, X)
    before = graph_def.SerializeToString(deterministic=True)
    assert rewrite(graph_def, [], outputs=outputs) is not graph_def
    rewrite(graph_def, "inline_calls,handle_cross_cluster_dependencies", outputs=outputs)
    assert graph_def.SerializeToString(deterministic=True) == before


@pytest.mark.parametrize(
    ("passes", "outputs", "cause"),
    [
        (["cluster_ops_by_polcy"], ["y"], "Did you mean 'cluster_ops_by_policy'"),
        (["prune"], ["yy"], "'yy', which is not in the graph. Did you mean 'y'"),
        (["prune"], ["y:3"], "no output 3"),
        (["prune"], [], "name what will be fetched"),
        (["expand"], ["y"], "Run inline_calls and handle_cross_cluster_dependencies first"),
    ],
)
def test_a_bad_request_is_refused(passes, outputs, cause):
    g = Handwritten()
    g.float_op("y", "Neg", g.placeholder("x", [2]))
    with pytest.raises(ValueError, match=cause):
        rewrite(g.graph_def, passes, outputs=outputs)


def test_every_pass_is_in_the_manual():
    manual = (pathlib.Path(__file__).parents[2] / "docs" / "passes.md").read_text()
    assert [name for name in PASSES if f"`{name}`" not in manual] == []
