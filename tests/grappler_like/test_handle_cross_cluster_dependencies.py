"""The pass run alone, and what crosses without a copy. For copies, see runtime/test_resharding."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.graph_defs import Handwritten, named, of_type, op_counts, run, text, traced
from tests.oracle import T, assert_holds, layout
from tests.stages import meshes, rows

A = dr.Mesh({"x": 2}, ["CPU:0", "CPU:1"], name="a")
B = dr.Mesh({"y": 3}, ["CPU:2", "CPU:3", "CPU:4"], name="b")
ON_A, ON_B = layout("x-", A), layout("-y", B)
X = np.arange(24, dtype=np.float32).reshape(4, 6)
CUSTOM = "/job:localhost/replica:0/task:0/device:CUSTOM:0"


def handled(graph_def, outputs=("y",)):
    return dr.grappler_like.rewrite(
        graph_def, ["handle_cross_cluster_dependencies"], outputs=outputs
    )


def negated_on_a(shape=(4, 6)):
    g = Handwritten()
    g.placeholder("x", shape, _layout=(ON_A,))
    g.float_op("h", "Neg", "x", _mesh=A)
    return g


@pytest.mark.parametrize(
    ("op", "attributes", "expected"),
    [
        ("Relayout", {"layout": ON_B, "device": CUSTOM}, ON_B),
        ("CopyToMesh", {"layout": ON_B}, ON_B),
        ("CopyToMesh", {"mesh": B, "_layout": (ON_B,), "_mesh": B}, ON_B),
        ("CopyToMesh", {"mesh": B}, layout("--", B)),
    ],
)
def test_a_copy_becomes_a_send_and_a_recv(op, attributes, expected):
    g = negated_on_a()
    g.float_op("y", "Square", g.float_op("copy", op, "h", **attributes))
    out = handled(g.graph_def)
    (send,), (recv,) = of_type(out, "Send"), of_type(out, "Recv")
    assert op not in op_counts(out)
    assert (send.device, recv.device) == (A.devices[0], B.devices[0])
    assert text(send, "tensor_name") == text(recv, "tensor_name")
    assert text(recv, "_layout") == expected.to_string()
    assert [text(named(out, name), "_mesh") for name in "hy"] == [A.to_string(), B.to_string()]
    np.testing.assert_array_equal(run(out, ["y"], x=X)[0], X**2)


@pytest.mark.parametrize(
    ("op", "more"), [("RelayoutLike", {"U": tf.float32}), ("CopyToMeshGrad", {})]
)
def test_a_copy_like_another_value_goes_where_that_lies(op, more):
    g = negated_on_a()
    g.float_op("y", op, "h", g.placeholder("like", (4, 6), _layout=(ON_B,)), **more)
    out = handled(g.graph_def)
    assert text(of_type(out, "Recv")[0], "_layout") == ON_B.to_string()
    np.testing.assert_array_equal(run(out, ["y"], x=X)[0], -X)


@pytest.mark.parametrize("mesh", [dr.Mesh({"y": 1}, ["GPU:7"]), dr.Mesh.abstract({"y": 64})])
def test_rewriting_needs_no_devices(mesh):
    g = negated_on_a()
    g.float_op("y", "Relayout", "h", layout=layout("-y", mesh))
    assert text(of_type(handled(g.graph_def), "Recv")[0], "_mesh") == mesh.to_string()


def test_a_relayout_on_one_mesh_sends_nothing_and_still_runs():
    g = negated_on_a()
    g.float_op("y", "Relayout", "h", layout=layout("-x", A), device=CUSTOM)
    out = handled(g.graph_def)
    assert "Send" not in op_counts(out)
    np.testing.assert_array_equal(run(out, ["y"], x=X)[0], -X)


@pytest.mark.parametrize("annotated", [False, True])
def test_a_copied_constant_is_cloned_with_the_target_layout(annotated):
    g = Handwritten()
    source = g.const("c", X, _mesh=A)
    source = g.float_op("pinned", "Relayout", source, layout=ON_A) if annotated else source
    g.float_op("y", "Neg", g.float_op("copy", "CopyToMesh", source, layout=ON_B))
    out = handled(g.graph_def)
    assert op_counts(out) == {"Const": 1, "Neg": 1}
    (clone,) = of_type(out, "Const")
    assert (text(clone, "_mesh"), text(clone, "_layout")) == (B.to_string(), ON_B.to_string())
    np.testing.assert_array_equal(run(out, ["y"])[0], -X)


def test_a_cloned_constant_stays_for_its_other_users():
    g = Handwritten()
    g.float_op("y", "CopyToMesh", g.const("c", X, _mesh=A), layout=ON_B)
    g.float_op("z", "Neg", "c")
    out = handled(g.graph_def, ["y", "z"])
    assert {text(n, "_mesh") for n in of_type(out, "Const")} == {A.to_string(), B.to_string()}
    np.testing.assert_array_equal(run(out, ["y", "z"]), [X, -X])


def test_what_is_computed_from_a_constant_is_sent():
    g = Handwritten()
    g.float_op("y", "CopyToMesh", g.float_op("h", "Neg", g.const("c", X, _mesh=A)), layout=ON_B)
    assert op_counts(handled(g.graph_def))["Send"] == 1


def there_and_back(x):
    there = dr.copy_to_mesh(dr.relayout(x, ON_A) * 2.0, ON_B) * 2.0
    return dr.copy_to_mesh(there, ON_A) + dr.copy_to_mesh(there + 1.0, ON_A)


def test_keys_are_unique_and_the_same_every_time():
    graph_def, outputs = traced(there_and_back, X)
    out = handled(graph_def, outputs)
    keys = [text(node, "tensor_name") for node in of_type(out, "Send")]
    assert len(set(keys)) == len(keys) == 3
    assert sorted(keys) == sorted(text(node, "tensor_name") for node in of_type(out, "Recv"))
    assert out == handled(graph_def, outputs)
    np.testing.assert_array_equal(run(out, outputs, x=X)[0], 8 * X + 1)


def test_a_second_run_changes_nothing():
    graph_def, outputs = traced(there_and_back, X)
    out = handled(graph_def, outputs)
    assert handled(out, outputs) == out


def test_new_keys_avoid_those_that_the_graph_has():
    g = negated_on_a()
    g.float_op("y", "Relayout", "h", layout=ON_B)
    g.graph_def = handled(g.graph_def)
    g.float_op("z", "Relayout", "y", layout=ON_A)
    out = handled(g.graph_def, ["z"])
    assert len({text(node, "tensor_name") for node in of_type(out, "Send")}) == 2
    np.testing.assert_array_equal(run(out, ["z"], x=X)[0], -X)


def test_copies_in_calls_loops_and_branches_run():
    call = tf.function(there_and_back, autograph=False)

    def nested(x):
        def body(i, v):
            return i + 1, tf.cond(i > 0, lambda: call(v), lambda: v + 1.0)

        return call(tf.while_loop(lambda i, _: i < 3, body, [0, dr.relayout(x, ON_A)])[1])

    graph_def, outputs = traced(nested, X)
    out = handled(graph_def, outputs)
    assert op_counts(out)["Send"] == 6
    np.testing.assert_array_equal(run(out, outputs, x=X), run(graph_def, outputs, x=X))


def test_a_gradient_is_sent_back():
    def gradient(x):
        x = dr.relayout(x, ON_A)
        return tf.gradients(tf.square(dr.copy_to_mesh(x, ON_B)), x)[0]

    graph_def, outputs = traced(gradient, X)
    out = handled(graph_def, outputs)
    assert [node.device for node in of_type(out, "Send")] == [A.devices[0], B.devices[0]]
    np.testing.assert_array_equal(run(out, outputs, x=X)[0], 2 * X)


@pytest.mark.parametrize("stated", [{"_mesh": B}, {"_layout": (ON_B,)}])
def test_an_op_that_reads_another_mesh_is_refused(stated):
    g = negated_on_a()
    g.float_op("y", "Square", "h", **stated)
    with pytest.raises(dr.MeshError, match=r"Square 'y'.*'a'.*'b'.*copy_to_mesh"):
        handled(g.graph_def)


def test_a_graph_without_a_mesh_is_refused():
    with pytest.raises(dr.MeshError, match="no mesh"):
        handled(*traced(tf.square, X))


def test_a_layout_that_does_not_parse_is_refused():
    g = negated_on_a()
    g.float_op("y", "CopyToMesh", "h", layout="sharding_specs:y, mesh:nonsense")
    with pytest.raises(dr.LayoutError, match=r"CopyToMesh 'y'.*Cannot parse"):
        handled(g.graph_def)


@pytest.mark.parametrize("shape", [(4, None), None])
def test_a_copy_of_unknown_shape_is_refused(shape):
    g = negated_on_a(shape)
    g.float_op("y", "CopyToMesh", "h", mesh=B)
    with pytest.raises(dr.UnsupportedError, match=r"CopyToMesh 'y'.*unknown shape"):
        handled(g.graph_def)


def test_small_values_cross_by_themselves(config):
    first, second = meshes(2)

    def step(x):
        y = dr.copy_to_mesh(tf.tanh(x), rows(second))
        (x, y), norm = tf.clip_by_global_norm([x, y], 0.5)
        return x, y * tf.fill(y.shape, norm)

    x = T((6, 6)).array()
    got = dr.function(step, config=config)(dr.shard(x, rows(first)))
    assert [value.layout.mesh for value in got] == [first, second]
    for pair in zip(got, tf.function(step)(x)):
        assert_holds(*pair)


def test_what_follows_from_constants_is_made_on_each_mesh():
    first, second = meshes(2)

    def step(x):
        mask = tf.linalg.band_part(tf.ones([256, 256]), -1, 0)
        return dr.copy_to_mesh(x @ mask, rows(second)) @ mask

    program = dr.function(step).lower(dr.TensorSpec([2, 256], tf.float32, rows(first)))
    assert [collective.shape for collective in program.collectives] == [(1, 256)]
