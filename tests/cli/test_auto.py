import re

import pytest
import tensorflow as tf

from tests.cli.models import assert_same, normal, pieces, save, signature

AUTO = ("--mesh=model=4", "--layout=auto")


class Wide(tf.Module):
    def __init__(self, make=tf.Variable):
        self.up = make(normal(256, 1024) / 16, name="up/kernel")
        self.down = make(normal(1024, 256) / 32, name="down/kernel")
        self.__call__ = tf.function(self.forward, [tf.TensorSpec([8, 256], name="x")])

    def forward(self, x):
        return {"y": tf.tanh(x @ self.up) @ self.down}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save(Wide(), tmp_path_factory.mktemp("wide"))


def test_the_search_shards_large_weights_and_its_flag_file_repeats_that(wide, convert, tmp_path):
    kept = tmp_path / "kept.flags"
    found = signature(convert(wide, *AUTO, f"--save_layouts={kept}"))
    assert_same(found(x=normal(8, 256)), signature(wide)(x=normal(8, 256)), 1e-4)
    assert sorted(kept.read_text().split()) == [
        "--layout=down/kernel=model,",
        "--layout=up/kernel=,model",
        "--mesh=model=4",
    ]
    assert pieces(signature(convert(wide, f"--flagfile={kept}", name="again"))) == pieces(found)


def test_a_memory_limit_needs_no_search(convert, tmp_path):
    module = tf.Module()
    module.keys = tf.Variable(normal(512, 4), name="keys")
    module.__call__ = tf.function(
        lambda x: {"y": tf.nn.softmax(x @ tf.transpose(module.keys)) @ module.keys},
        [tf.TensorSpec([512, 4], name="x")],
    )
    source = save(module, tmp_path / "attention")
    flags = "--mesh=data=2", "--layout=x=data,", "--memory_limit=100KiB", "--verify"
    found = signature(convert(source, *flags))
    assert_same(found(x=normal(512, 4)), signature(source)(x=normal(512, 4)), 1e-4)
    assert float(re.search(r"peak memory ([\d.]+) KiB", convert.printed.out)[1]) <= 100


def test_other_layout_flags_are_kept(wide, convert):
    assert (0, (64, 1024)) in pieces(signature(convert(wide, *AUTO, "--layout=up/kernel=model,")))


def test_an_unknown_batch_size_stays_unknown(mlp, convert):
    convert(mlp, *AUTO, "--verify", "--bandwidth=model=10G", "--flops=1e3", "--latency=0")


def test_the_weights_of_a_frozen_graph_are_searched_too(convert, tmp_path):
    weight = normal(256, 1024).numpy() / 16
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [8, 256], name="x")
        tf.matmul(x, tf.constant(weight, name="w"), name="y")
    (source := tmp_path / "frozen.pb").write_bytes(graph.as_graph_def().SerializeToString())
    kept = tmp_path / "kept.flags"
    convert(source, *AUTO, "--outputs=y", "--verify", f"--save_layouts={kept}", name="out.pb")
    assert "--layout=w=,model" in kept.read_text().split()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((*AUTO, "--memory_limit=1KiB"), "least memory found"),
        ((*AUTO, "--memory_limit=lots"), "not an amount"),
        ((*AUTO, "--bandwidth=modle=1G"), "'modle'"),
        (("--mesh=model=4", "--flops=1G"), "--layout=auto"),
        (("--mesh=model=4", "--memory_limit=1KiB"), "largest tensors"),
    ],
)
def test_what_the_search_cannot_do_is_refused(mlp, refusal, flags, words):
    assert words in refusal(mlp, *flags, "--input_shape=x=512,6")
