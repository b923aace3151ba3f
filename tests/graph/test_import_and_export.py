import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.graph_defs import Handwritten, named, op_counts, run, traced
from tests.oracle import grad, layout
from tf_dtensor_rewrite.graph.exporter import export_graph
from tf_dtensor_rewrite.graph.importer import MAX_NESTING, import_graph

X = np.array([[3, -1, 2], [0, 5, 4]], np.float32)
MESH = dr.Mesh({"x": 2})


def round_trip(graph_def, outputs):
    return export_graph(import_graph(graph_def, outputs), outputs)


def control_flow(x):
    def body(i, v):
        return i + 1, tf.switch_case(
            i, [lambda: -v, lambda: tf.cond(v[0, 0] < 0, lambda: v * v, lambda: v)]
        )

    return tf.while_loop(lambda i, _: i < 2, body, [0, x])[1]


def gradient(x):
    return grad(control_flow)(x)


def ports(x):
    return tf.function(
        lambda v: [*tf.math.top_k(v, 2)[::-1], *tf.split(v, 3, 1)[1:]], autograph=False
    )(x)


def constants(x):
    values = [b"a\xff", True, -0.0, 1j, np.zeros((0, 2)), np.arange(2000)]
    return [x, *map(tf.constant, values), tf.constant([1.5], tf.bfloat16)]


def dataset(x):
    mapped = tf.data.Dataset.from_tensor_slices(x).map(tf.square)
    return mapped.reduce(tf.zeros(3), tf.add)


def annotations(x):
    return grad(lambda v: dr.copy_to_mesh(dr.relayout(v, layout("x-", MESH)), layout("--", MESH)))(
        x
    )


@pytest.mark.parametrize("fn", [control_flow, gradient, ports, constants, dataset, annotations])
def test_a_graph_computes_the_same_after_a_round_trip(fn):
    graph_def, outputs = traced(fn, X)
    out = round_trip(graph_def, outputs)
    for got, want in zip(run(out, outputs, x=X), run(graph_def, outputs, x=X), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    assert op_counts(round_trip(out, outputs)) == op_counts(out)


def test_names_devices_control_edges_and_dtensors_ops_are_kept():
    g = Handwritten()
    g.float_op("first", "Neg", g.placeholder("x", [2]))
    g.float_op("y", "Relayout", "x", "^first", device="/device:CPU:1", layout=layout("x", MESH))
    assert named(round_trip(g.graph_def, ["y"]), "y") == named(g.graph_def, "y")


def test_a_long_chain_needs_no_recursion():
    g = Handwritten()
    for index in range(5000):
        g.float_op(f"n{index}", "Neg", f"n{index + 1}")
    g.placeholder("n5000", [])
    assert op_counts(round_trip(g.graph_def, ["n0"]))["Neg"] == 5000


def nested_calls(depth, *, recursive=False):
    """y = f0(x), where each function calls the next by its name."""
    g = Handwritten()
    g.op("y", "f0", g.placeholder("x", []))
    for index in range(depth):
        function, body = g.graph_def.library.function.add(), Handwritten()
        function.signature.name = f"f{index}"
        function.signature.input_arg.add(name="a", type=tf.float32.as_datatype_enum)
        function.signature.output_arg.add(name="y", type=tf.float32.as_datatype_enum)
        if index + 1 < depth or recursive:
            body.op("n", f"f{(index + 1) % depth}", "a")
        else:
            body.float_op("n", "Neg", "a")
        function.node_def.extend(body.graph_def.node)
        function.ret["y"] = "n:y:0"
    return g.graph_def


def test_calls_nest_up_to_the_limit():
    flat = dr.grappler_like.rewrite(nested_calls(MAX_NESTING), ["inline_calls"], outputs=["y"])
    assert run(flat, ["y"], x=2.0) == [-2.0]
    assert len(round_trip(nested_calls(MAX_NESTING), ["y"]).library.function) == MAX_NESTING


@pytest.mark.parametrize(
    "graph_def",
    [nested_calls(MAX_NESTING + 1), nested_calls(2, recursive=True)],
    ids=["deep", "recursive"],
)
def test_deeper_nesting_and_recursion_are_refused(graph_def):
    with pytest.raises(dr.UnsupportedError, match="calls itself, or lies over 100 calls deep"):
        import_graph(graph_def, ["y"])


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["y Neg z", "z Neg y"], "cycle through"),
        (["y Neg x ^y"], "cycle through"),
        (["y Frobnicate x"], "Frobnicate 'y': Unknown op type"),
        (["y Neg xx"], "'y' reads 'xx', which is not in the graph. Did you mean 'x'"),
        (["y Neg x:1"], "no output 1"),
        (["y Neg x:first"], "no output first"),
        (["y Neg x", "y Neg x"], "Two ops .* named 'y'"),
        (["y Cast x"], "lacks its attribute 'DstT'"),
        (["y Relayout x"], "lacks its attribute 'layout'"),
        (["y AddV2 x"], "takes 2 operands, but has 1"),
    ],
)
def test_a_malformed_graph_is_refused(lines, cause):
    g = Handwritten()
    g.placeholder("x", [2])
    for line in lines:
        g.float_op(*line.split())
    with pytest.raises(dr.UnsupportedError, match=cause):
        import_graph(g.graph_def, ["y"])


def test_a_missing_function_is_refused():
    graph_def, outputs = traced(ports, X)
    graph_def.ClearField("library")
    with pytest.raises(dr.UnsupportedError, match="library does not hold"):
        import_graph(graph_def, outputs)
