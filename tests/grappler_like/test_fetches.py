"""Each output of a rewritten graph runs the effects that it ran before, and no others."""

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tf_dtensor_rewrite.grappler_like import pipeline, rewrite

v1, raw = tf.compat.v1, tf.raw_ops
OUTPUTS = ["^init", "loss", "^train", "after", "count"]
FETCHES = [["init"], ["loss"], ["train"], ["loss"], ["loss", "train"], ["after"], ["count"]] * 2


def training_graph():
    with tf.Graph().as_default() as graph:
        w, n = (raw.VarHandleOp(dtype=tf.float32, shape=[], shared_name=name) for name in "wn")

        def read(handle):
            return raw.ReadVariableOp(resource=handle, dtype=tf.float32)

        with tf.control_dependencies([raw.AssignVariableOp(resource=n, value=0.0)]):
            raw.AssignVariableOp(resource=w, value=1.0, name="init")
        loss = tf.square(dr.relayout(read(w), dr.Layout([], dr.Mesh({"x": 2}))), name="loss")
        update = raw.AssignSubVariableOp(resource=w, value=0.25 * loss)
        tf.group(update, raw.AssignAddVariableOp(resource=n, value=1.0), name="train")
        with tf.control_dependencies([update]):
            tf.add(read(w), loss, name="after")
        tf.identity(read(n), name="count")
    return graph.as_graph_def()


def history(graph_def, renamed=None):
    config = v1.ConfigProto(device_count={"CPU": 2})
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        tf.import_graph_def(graph_def, name="")
        tensors = {name: f"{(renamed or {}).get(name, name)}:0" for name in OUTPUTS}
        tensors = {name: tensor for name, tensor in tensors.items() if name[0] != "^"}
        return [session.run([tensors.get(name, name) for name in names]) for names in FETCHES]


@pytest.mark.parametrize(
    "passes", [*pipeline.SIMPLIFY, "order_effects", "prune,fuse", "inline_calls,forward_variables"]
)
def test_a_pass_keeps_the_effects_of_each_output(passes):
    original = training_graph()
    assert history(rewrite(original, passes, outputs=OUTPUTS)) == history(original)


def test_a_cluster_joins_no_outputs():
    def arithmetic(graph):
        return [[node for node in graph.nodes if node.op in ("Square", "Mul")], []]

    original, config = training_graph(), dr.Config(cluster_policy=arithmetic)
    rewritten = rewrite(original, "cluster_ops_by_policy", outputs=OUTPUTS, config=config)
    assert len(rewritten.library.function) == 2
    assert history(rewritten) == history(original)


def test_the_blocks_of_an_output_keep_its_effects():
    original = training_graph()
    passes = [*pipeline.SIMPLIFY, *pipeline.PARTITION, "lower_collectives"]
    lowered = rewrite(original, passes, outputs=OUTPUTS, config=dr.Config(collectives="local"))
    renamed = {name: f"output_{i}" for i, name in enumerate(["loss", "after", "count"])}
    assert history(lowered, renamed) == history(original)


def test_two_rewritten_graphs_can_be_imported_into_one():
    def rewritten(body, oplist):
        def fn(a):
            looped = tf.while_loop(lambda x: x < 9, lambda x: [body(x)], [a])[0]
            return tf.identity(body(looped), name="y")

        graph = tf.function(fn).get_concrete_function(tf.TensorSpec([], name="a")).graph
        config = dr.Config(oplist=oplist)
        passes = ["inline_calls", "cluster_ops_by_policy"]
        return graph.as_graph_def(), rewrite(
            graph.as_graph_def(), passes, outputs="y", config=config
        )

    graphs = [
        *rewritten(lambda a: a * 3 - 1, "Mul,Sub"),
        *rewritten(lambda a: a + 5 - 1, "AddV2,Sub"),
    ]
    with tf.Graph().as_default(), v1.Session() as session:
        one = tf.constant(1.0)
        ys = [tf.import_graph_def(g, {"a:0": one}, ["y:0"])[0] for g in [*graphs, graphs[1]]]
        assert session.run(ys) == [41, 41, 13, 13, 41]
