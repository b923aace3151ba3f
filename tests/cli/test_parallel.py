import numpy as np
import pytest
import tensorflow as tf

from tests.cli.models import MEGATRON, assert_same, normal, pieces, save, signature


class Block(tf.Module):
    """Attention and a mixture of experts, for any batch and length. No name says what is what."""

    def __init__(self):
        shapes = {"a": (16, 16), "b": (16, 16), "c": (16, 16), "d": (16, 16)}
        shapes |= {"router": (16, 2), "e": (2, 16, 24), "f": (2, 24, 16)}
        self.w = {
            name: tf.Variable(normal(index + 1, *shape)[0] / 4, name=name)
            for index, (name, shape) in enumerate(shapes.items())
        }
        self.__call__ = tf.function(self.forward, [tf.TensorSpec([None, None, 16], name="x")])

    def forward(self, x):
        w, (batch, length, _) = self.w, tf.unstack(tf.shape(x))
        q, k, v = (tf.reshape(x @ w[name], [batch, length, 4, 4]) for name in "abc")
        scores = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", q, k))
        x += tf.reshape(tf.einsum("bhqk,bkhd->bqhd", scores, v), [batch, length, 16]) @ w["d"]
        routed = tf.einsum("bte,btd->ebtd", tf.nn.softmax(x @ w["router"]), x)
        hidden = tf.nn.relu(tf.einsum("ebtd,edh->ebth", routed, w["e"]))
        return {"y": x + tf.reduce_sum(tf.einsum("ebth,ehd->ebtd", hidden, w["f"]), 0)}


@pytest.fixture
def layouts(convert, tmp_path):
    """Converts and verifies, and returns the layouts that are kept as flags."""

    def layouts(source, *flags, name="out"):
        kept = tmp_path / f"{name}.flags"
        convert(source, *flags, f"--save_layouts={kept}", "--verify", name=name)
        lines = [line.split("=") for line in kept.read_text().split()]
        return {words[1]: words[2] for words in lines if words[0] == "--layout"}

    return layouts


def test_heads_and_experts_are_found_with_the_batch_and_the_length_unknown(layouts, tmp_path):
    flags = ("--mesh=e=2,model=2", "--tensor=model", "--expert=e")
    assert layouts(save(Block(), tmp_path / "in"), *flags) == {
        **dict.fromkeys("abc", ",model"),
        "d": "model,",
        "e": "e,,model",
        "f": "e,model,",
    }


def test_tensor_parallelism_is_megatrons_and_its_flag_file_repeats_it(mlp, convert, tmp_path):
    kept = tmp_path / "kept.flags"
    found = signature(convert(mlp, "--mesh=model=4", "--tensor=model", f"--save_layouts={kept}"))
    assert_same(found(x=normal(5, 6)), signature(mlp)(x=normal(5, 6)))
    for name, flags in (("by hand", MEGATRON), ("again", [f"--flagfile={kept}"])):
        assert pieces(signature(convert(mlp, *flags, name=name))) == pieces(found)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--batch_axis=a+b"], {"x": "a+b,"}),
        (["--fsdp=a"], {"x": "a,", "up/kernel": ",a", "down/kernel": "a,"}),
        (["--fsdp=a", "--batch_axis="], {"up/kernel": ",a", "down/kernel": "a,"}),
        (["--fsdp=b", "--batch_axis=a, b"], {"x": "a+b,", "up/kernel": ",b", "down/kernel": "b,"}),
        (
            ["--tensor=b", "--batch_axis=a", "--layout=up.*=a,", "--layout=x=..."],
            {"up/kernel": "a,", "down/kernel": "b,"},
        ),
    ],
)
def test_the_flags_combine_and_patterns_override_them(mlp, layouts, flags, expected):
    assert layouts(mlp, "--mesh=a=2,b=2", *flags) == expected


def test_a_signature_that_uses_one_weight_does_not_decide_for_all(layouts, tmp_path):
    model = Block()
    first = tf.function(lambda: tf.reduce_sum(model.w["d"]), [])
    source = save(model, tmp_path / "in", a_norm=first, serve=model.__call__)
    found = layouts(source, "--mesh=model=2", "--tensor=model")
    assert (found["a"], found["d"]) == (",model", "model,")


def test_the_weights_of_a_frozen_graph_are_sharded(layouts, tmp_path):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 32], "x")
        hidden = tf.tanh(x @ tf.constant(np.eye(32, 128, dtype="f"), name="up"))
        tf.matmul(hidden, tf.constant(np.eye(128, 32, dtype="f"), name="down"), name="y")
    (source := tmp_path / "in.pb").write_bytes(graph.as_graph_def().SerializeToString())
    flags = ("--outputs=y", "--mesh=m=2", "--tensor=m")
    assert layouts(source, *flags, name="out.pb") == {"up": ",m", "down": "m,"}


def test_a_model_with_nothing_to_split_says_so(convert, refusal, tmp_path):
    model = tf.Module()
    model.__call__ = tf.function(lambda x: x + 1, [tf.TensorSpec(None)])
    source = save(model, tmp_path / "in")
    assert "rank is unknown" in refusal(source, "--mesh=a=2", "--batch_axis=a")
    convert(source, "--mesh=a=2", "--tensor=a")
    assert "warning: No weight was found" in convert.printed.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--tensor=modle"], "Did you mean 'model'"),
        (["--tensor=model", "--fsdp=model"], "--tensor and --fsdp are both 'model'"),
        (["--tensor=model", "--batch_axis=model"], "--tensor and --batch_axis"),
        (["--expert=model"], "no weight stacks"),
        (["--fsdp=model", "--passes=prune"], "--fsdp needs a whole conversion"),
    ],
)
def test_axes_that_cannot_serve_are_refused(mlp, refusal, flags, words):
    assert words in refusal(mlp, "--mesh=model=2", *flags)
