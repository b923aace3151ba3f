import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_dtensor_rewrite as dr
from tests.graph_defs import Handwritten, named, of_type, op_counts, run, traced
from tests.oracle import T, compare, layout
from tf_dtensor_rewrite.grappler_like.cluster_ops_by_policy import by_mesh

X = np.array([1, 2, 3], np.float32)


def clustered(graph_def, outputs=("y",), oplist="AddV2,Sub", **options):
    config = dr.Config(oplist=oplist, **options)
    return dr.grappler_like.rewrite(
        graph_def, ["cluster_ops_by_policy"], outputs=outputs, config=config
    )


def clusters(graph_def):
    """The op types behind each call to a cluster, by the call's name."""
    bodies = {f.signature.name: f.node_def for f in graph_def.library.function}
    calls = of_type(graph_def, "PartitionedCall") + of_type(graph_def, "StatefulPartitionedCall")
    callees = {call.name: call.attr["f"].func.name for call in calls}
    return {n: [op.op for op in bodies[f]] for n, f in callees.items() if f.startswith("cluster")}


def written(*lines):
    """A graph on the placeholder x, from lines such as "y Sub a x ^b @CPU:1"."""
    g = Handwritten()
    g.placeholder("x", [3])
    for line in lines:
        ops, _, device = line.partition(" @")
        g.float_op(*ops.split(), device=device and f"/device:{device}")
    return g.graph_def


def check(graph_def, expected, outputs=("y",), **options):
    out = clustered(graph_def, outputs, **options)
    assert clusters(out) == expected
    np.testing.assert_allclose(run(out, outputs, x=X), run(graph_def, outputs, x=X), rtol=1e-6)
    return out


@pytest.mark.parametrize("oplist", ["AddV2,Sub", "tf.AddV2, tf.Sub", ["tf.AddV2", "Sub"]])
def test_a_chain_becomes_a_call_where_its_last_op_stood(oplist):
    graph_def = written("a AddV2 x x", "between Neg x", "y Sub a between", "after Neg x")
    out = check(graph_def, {"y": ["AddV2", "Sub"]}, oplist=oplist)
    assert [node.name for node in out.node] == ["x", "between", "y", "after"]


def test_the_order_of_the_file_does_not_matter():
    check(written("y Sub x a", "a AddV2 x x"), {"y": ["AddV2", "Sub"]})


def test_a_call_carries_the_device():
    out = check(written("a AddV2 x x @CPU:1", "y Sub a x @CPU:1"), {"y": ["AddV2", "Sub"]})
    assert named(out, "y").device == "/device:CPU:1"


@pytest.mark.parametrize(
    ("lines", "outputs"),
    [
        pytest.param(["a Sub x x", "y AddV2 a x"], "y", id="wrong order"),
        pytest.param(["a AddV2 x x", "n Neg a", "y Sub n x"], "y", id="op between"),
        pytest.param(["a AddV2 x x", "s Sub a x", "y Mul s a"], "y", id="two users"),
        pytest.param(["a AddV2 x x", "y Sub a a"], "y", id="used twice"),
        pytest.param(["a AddV2 x x", "y Sub a x"], "ya", id="fetched"),
        pytest.param(["a AddV2 x x @CPU:0", "y Sub a x @CPU:1"], "y", id="two devices"),
        pytest.param(["a AddV2 x x", "n Neg x ^a", "y Sub a n"], "y", id="cycle"),
    ],
)
def test_what_is_no_chain_is_left_as_it_is(lines, outputs):
    graph_def = written(*lines)
    assert clustered(graph_def, list(outputs)) == graph_def


def test_an_empty_list_changes_nothing():
    graph_def = written("a AddV2 x x", "y Sub a x")
    assert clustered(graph_def, oplist="") == graph_def


def test_an_unknown_op_type_gets_the_nearest_names():
    with pytest.raises(ValueError, match=r"'AddV3'.*'AddV2'"):
        clustered(written("y Neg x"), oplist="AddV3,Sub")


def test_no_op_joins_two_chains():
    check(written("a AddV2 x x", "b AddV2 x x", "y Sub a b"), {"y": ["AddV2", "Sub"]})
    line = written("a Sin x", "b Sin a", "c Sin b", "d Sin c", "y Sin d")
    check(line, {"b": ["Sin", "Sin"], "d": ["Sin", "Sin"]}, oplist="Sin,Sin")


def test_control_dependencies_move_to_the_call():
    graph_def = written("w Neg x", "a AddV2 x x ^w", "z Neg x ^a", "y Sub a x")
    out = check(graph_def, {"y": ["AddV2", "Sub"]}, outputs=["y", "z"])
    assert "^w" in named(out, "y").input
    assert "^y" in named(out, "z").input


def test_of_two_chains_that_would_wait_for_each_other_one_is_taken():
    graph_def = written("a AddV2 x x", "b AddV2 x x", "y Sub a x ^b", "z Sub b x ^a")
    check(graph_def, {"y": ["AddV2", "Sub"]}, outputs=["y", "z"])


def test_a_fetched_port_keeps_its_number():
    def second(x):
        return tf.unstack(x + x, name="rows")[1]

    graph_def, _ = traced(second, X)
    check(graph_def, {"rows_1": ["AddV2", "Unpack"]}, outputs=["rows:1"], oplist="AddV2,Unpack")


def test_ops_can_be_fetched_among_tensors_and_the_unfetched_stay():
    g = Handwritten()
    g.graph_def = written("a AddV2 x x", "s Sub a x", "y Neg x")
    g.op("done", "NoOp", "^a")
    out = clustered(g.graph_def, ["done", "y"])
    assert (named(out, "done").op, named(out, "done").input) == ("NoOp", ["^s"])
    np.testing.assert_array_equal(run(out, ["s", "y"], x=X), [X, -X])


def test_an_op_colocated_with_a_clustered_one_still_imports():
    g = Handwritten()
    g.graph_def = written("a AddV2 x x", "s Sub a x")
    g.float_op("y", "Neg", "s", _class=("loc:@a",))
    check(g.graph_def, {"s": ["AddV2", "Sub"]})


def test_chains_are_found_inside_functions_but_not_across_them():
    inner = tf.function(lambda v: (v - 1.0) * (v + v - 2.0), autograph=False)

    def outer(x):
        looped = tf.while_loop(lambda v: v[0] < 9, lambda v: [v + v - 0.5], [x])[0]
        return inner(looped + x)

    graph_def, outputs = traced(outer, X)
    out = clustered(graph_def, outputs)
    assert op_counts(out)["PartitionedCall"] == 3
    np.testing.assert_array_equal(run(out, outputs, x=X), run(graph_def, outputs, x=X))


def counter(overwrite_between):
    """Reads a variable, overwrites it, and adds to the old value the new one or x."""
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [3], name="x")
        v = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[3], shared_name="v")
        tf.raw_ops.AssignVariableOp(resource=v, value=tf.ones(3), name="init")
        old = tf.raw_ops.ReadVariableOp(resource=v, dtype=tf.float32)
        with tf.control_dependencies([old]):
            write = tf.raw_ops.AssignVariableOp(resource=v, value=x * 10.0)
        with tf.control_dependencies([write]):
            new = tf.raw_ops.ReadVariableOp(resource=v, dtype=tf.float32, name="new")
        tf.add(old, -new if overwrite_between else x, name="y")
    return graph.as_graph_def()


@pytest.mark.parametrize("between", [False, True])
def test_a_first_op_with_effects_keeps_its_place_among_them(between):
    graph_def = counter(between)
    out = clustered(graph_def, ["y", "new"], oplist="ReadVariableOp,AddV2")
    assert clusters(out) == ({} if between else {"y": ["ReadVariableOp", "AddV2"]})
    got, want = (run(g, ["y", "new"], first=["init"], x=X) for g in (out, graph_def))
    np.testing.assert_array_equal(got, want)


def test_no_later_op_has_effects():
    graph_def = counter(False)
    assert clustered(graph_def, ["y", "new"], oplist="Mul,AssignVariableOp") == graph_def


def test_a_tf1_loop_survives():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [3], name="x")
        tf.compat.v1.disable_control_flow_v2()
        try:
            result = tf.while_loop(lambda v: v[0] < 9, lambda v: v + v - 0.5, [x])
        finally:
            tf.compat.v1.enable_control_flow_v2()
        tf.identity(result, name="y")
    check(graph.as_graph_def(), {"while/sub": ["AddV2", "Sub"]})


def test_a_users_policy_is_held_to_the_same_rules():
    def policy(graph):
        nodes = {node.name: node for node in graph.nodes}
        yield [nodes["a"], nodes["c"]]  # The path through b leaves it and comes back.
        yield [nodes["y"], nodes["c"], nodes["b"]]

    graph_def = written("a Neg x", "b Tanh a", "c Mul a b", "y Sub c b")
    check(graph_def, {"y": ["Tanh", "Mul", "Sub"]}, oplist=(), cluster_policy=policy)


def test_a_policy_that_yields_no_nodes_is_refused():
    with pytest.raises(ValueError, match="lists of nodes"):
        clustered(written("y Neg x"), cluster_policy=lambda graph: [["y"]])


@pytest.mark.parametrize("compiled", [False, True])
def test_clusters_are_compiled_on_request(compiled):
    graph_def = written("a AddV2 x x", "y Sub a x")
    out = check(graph_def, {"y": ["AddV2", "Sub"]}, compile_clusters=compiled)
    assert named(out, "y").attr["_XlaMustCompile"].b == compiled


def test_the_ops_of_each_mesh_can_be_outlined():
    a, b = dr.Mesh({"x": 2}, ["CPU:0", "CPU:1"]), dr.Mesh({"x": 2}, ["CPU:2", "CPU:3"])
    g = Handwritten()
    g.float_op("h", "Tanh", g.float_op("n", "Neg", g.placeholder("x", [3], _mesh=a)))
    g.float_op("copy", "Relayout", "h", layout=layout("x", b))
    g.float_op("y", "Exp", g.float_op("s", "Square", "copy"))
    names = ["handle_cross_cluster_dependencies", "cluster_ops_by_policy"]
    config = dr.Config(cluster_policy=by_mesh)
    out = dr.grappler_like.rewrite(g.graph_def, names, outputs=["y"], config=config)
    assert clusters(out) == {"h": ["Neg", "Tanh"], "y": ["Square", "Exp"]}
    assert op_counts(out)["Send"] == 1
    np.testing.assert_allclose(run(out, ["y"], x=X)[0], np.exp(np.tanh(-X) ** 2), rtol=1e-6)


@pytest.mark.parametrize("back_end", ["local", "raw_ops"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_partitioned_function_has_a_cluster_on_each_device(back_end, compiled):
    config = dr.Config(collectives=back_end, oplist="AddV2,Sub", compile_clusters=compiled)
    program = compare(lambda x: tf.reduce_sum(x + x - 1.0), T((8, 2), "x-"), config=config)
    assert len({node.device for node in of_type(program.graph_def, "PartitionedCall")}) == 4


@st.composite
def tangles(draw):
    names, lines = ["x"], []
    for index in range(draw(st.integers(2, 10))):
        recent, earlier = st.sampled_from(names[-2:]), st.sampled_from(names)
        waits = " ".join(f"^{name}" for name in draw(st.lists(earlier, max_size=2, unique=True)))
        lines.append(f"n{index} {draw(st.sampled_from(['AddV2', 'Sub']))} {draw(recent)} x {waits}")
        names.append(f"n{index}")
    return written(*draw(st.permutations(lines))), names[-2:]


@given(tangles())
def test_random_graphs_with_control_edges_keep_their_values(tangle):
    graph_def, outputs = tangle
    out = clustered(graph_def, outputs)
    np.testing.assert_array_equal(run(out, outputs, x=X), run(graph_def, outputs, x=X))
