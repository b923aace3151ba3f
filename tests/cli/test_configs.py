from pathlib import Path

import pytest
import tensorflow as tf

from tests.cli.models import Mlp, assert_same, normal, op_types, pieces, save, signature

CONFIGS = Path(__file__).parents[2] / "configs"
PIECES = {
    "data_parallel": {(0, (6, 10)), (0, (10, 3))},
    "fsdp": {(3, (6, 3)), (3, (3, 3))},
    "megatron": {(3, (6, 3)), (3, (3, 3))},
    "two_meshes": {(0, (6, 5)), (1, (6, 5)), (2, (5, 3)), (3, (5, 3)), (2, (3,))},
}


def flagfile(name):
    return f"--flagfile={CONFIGS / name}.flags"


def test_every_flag_file_has_a_test():
    tested = {*PIECES, "op_clustering", "bfloat16_reduction"}
    assert {path.stem for path in CONFIGS.iterdir()} == tested


@pytest.mark.parametrize("name", PIECES)
def test_a_flag_file_places_the_weights_as_it_says(mlp, convert, name):
    new = signature(convert(mlp, flagfile(name), "--input_shape=x=8,6"))
    assert_same(new(x=normal(8, 6)), signature(mlp)(x=normal(8, 6)))
    assert PIECES[name] <= set(pieces(new))
    assert ("[data, -]" in convert.printed.out) == (name in ("data_parallel", "fsdp"))
    assert ("Send" in op_types(new.graph.as_graph_def())) == (name == "two_meshes")


def test_op_clustering_outlines_the_chain(tmp_path, convert):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [4], "x")
        tf.subtract(x + x, x, "y")
    (source := tmp_path / "in.pbtxt").write_text(str(graph.as_graph_def()))
    out = convert(source, flagfile("op_clustering"), "--outputs=y", "--verify", name="out.pb")
    types = op_types(tf.compat.v1.GraphDef.FromString(out.read_bytes()))
    assert types == ["Placeholder", "PartitionedCall", "AddV2", "Sub"]


def test_bfloat16_reduction_sums_in_float32(tmp_path, convert):
    source = save(Mlp(tf.bfloat16), tmp_path / "in")
    flags = (flagfile("bfloat16_reduction"), "--input_shape=x=8,6")
    convert(source, *flags, "--verify")
    assert "receives 144 B" in convert.printed.out  # 2 * 3/4 of 8 * 3 floats.
    convert(source, *flags, "--bf16_max_group_size=8", name="narrow")
    assert "receives 72 B" in convert.printed.out
