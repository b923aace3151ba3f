import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

import tf_dtensor_rewrite as dr
from tests.cli.models import MEGATRON, assert_same, normal, op_types

v1 = tf.compat.v1


def written(build, path):
    with tf.Graph().as_default() as graph:
        build()
    proto = graph.as_graph_def()
    path.write_bytes(str(proto).encode() if path.suffix == ".pbtxt" else proto.SerializeToString())
    return str(path)


def read(path):
    if path.suffix == ".pbtxt":
        return text_format.Parse(path.read_text(), v1.GraphDef())
    return v1.GraphDef.FromString(path.read_bytes())


def session(path):
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(read(path), name="")
    return v1.Session(graph=graph, config=v1.ConfigProto(device_count={"CPU": 4}))


UP, DOWN, X = (normal(*shape).numpy() for shape in ((6, 10), (10, 3), (5, 6)))


def frozen():
    x = v1.placeholder(tf.float32, [None, 6], "x")
    scale = v1.placeholder_with_default(2.0, [], "scale")
    hidden = tf.tanh(x @ tf.constant(UP, name="up/kernel"), "hidden")
    tf.multiply(hidden @ tf.constant(DOWN, name="down/kernel"), scale, "y")


@pytest.mark.parametrize("suffix", [".pb", ".pbtxt"])
def test_a_frozen_graph_keeps_its_names_and_holds_its_weights_in_pieces(tmp_path, convert, suffix):
    written(frozen, source := tmp_path / f"in{suffix}")
    out = convert(source, "--outputs=y,hidden:0", *MEGATRON, "--verify", name=f"out{suffix}")
    for feeds in ({"x:0": X}, {"x:0": X[:2], "scale:0": 3}):
        assert_same(*(session(path).run(["y:0", "hidden:0"], feeds) for path in (out, source)))
    nodes = {node.name: node for node in read(out).node}
    assert "up/kernel" not in nodes
    assert nodes["up/kernel/piece_3"].device.endswith("CPU:3")
    np.testing.assert_array_equal(
        tf.make_ndarray(nodes["up/kernel/piece_1"].attr["value"].tensor), UP[:, 3:6]
    )


def test_an_initialiser_runs_apart_from_the_other_outputs(tmp_path, convert):
    def build():
        up, steps = tf.Variable(UP, name="up/kernel"), tf.Variable(0.0, name="steps")
        x = v1.placeholder(tf.float32, [5, 6], "x")
        tf.identity(x @ up * steps.assign_add(1.0), "y")
        tf.group(up.initializer, steps.initializer, name="init")

    written(build, source := tmp_path / "in.pb")
    flags = ("--outputs=init,y", "--mesh=d=2,m=2", "--layout=up/kernel=,m", "--layout=x=d,")
    run = session(convert(source, *flags, "--verify", name="out.pb")).run
    run("init")
    for step in (1, 2):
        assert_same(run("y:0", {"x:0": X}), step * X @ UP)


def test_dtensors_annotations_give_the_layouts(tmp_path, convert):
    layout = dr.Layout(["x", None], dr.Mesh({"x": 4})).to_string()

    def build():
        x = tf.raw_ops.Placeholder(dtype=tf.float32, shape=[5, 6], name="x")
        rows = v1.get_default_graph().create_op(
            "Relayout", [x], attrs={"layout": v1.AttrValue(s=layout.encode())}
        )
        tf.reduce_sum(tf.exp(rows.outputs[0]), 0, name="y")

    written(build, source := tmp_path / "in.pbtxt")
    out = convert(source, "--outputs=y", "--verify", "--nofuse", name="out.pbtxt")
    assert op_types(read(out)).count("Exp") == 4
    assert_same(session(out).run("y:0", {"x:0": X}), np.exp(X).sum(0))


def test_chosen_passes_see_the_layouts_of_the_flags_and_each_is_dumped(tmp_path, convert):
    written(frozen, source := tmp_path / "in.pb")
    passes = ["inline_calls", "handle_cross_cluster_dependencies", "propagate_layouts"]
    flags = (f"--passes={','.join(passes)}", f"--dump_dir={tmp_path / 'dump'}")
    layouts = ("--mesh=data=4", "--layout=x=data,", "--input_shape=x=8,6")
    out = read(convert(source, "--outputs=y", *layouts, *flags, name="out.pbtxt"))
    (hidden,) = [node for node in out.node if node.op == "Tanh"]
    assert hidden.attr["_layout"].list.s[0].startswith(b"sharding_specs:data,unsharded,")
    dumps = sorted((tmp_path / "dump").iterdir())
    assert [path.stem[4:] for path in dumps] == passes
    assert all(read(path).node for path in dumps)


def test_text_may_have_a_byte_order_mark_crlf_and_comments_at_any_path(tmp_path, convert):
    written(frozen, plain := tmp_path / "in.pbtxt")
    source = tmp_path / "modèle du jour"
    text = "# Un café.\n" + plain.read_text()
    source.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    flags = ("--outputs=y", *MEGATRON)
    want = convert(plain, *flags, name="want.pbtxt").read_text()
    assert convert(source, *flags, name="où ça/ici").read_text() == want


def test_an_input_may_be_an_output_too(tmp_path, convert):
    written(frozen, source := tmp_path / "in.pb")
    flags = ("--outputs=x,y", "--mesh=d=2", "--layout=x=d,", "--input_shape=x=5,6")
    out = convert(source, *flags, name="out.pb")
    assert_same(*(session(path).run(["x:0", "y:0"], {"x:0": X}) for path in (out, source)))
