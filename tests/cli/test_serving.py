"""A converted model in a session, which is how TF Serving loads it."""

import shlex
from pathlib import Path

import pytest
import tensorflow as tf

from tests.cli.models import MEGATRON, assert_same, normal, serve_in_session
from tf_dtensor_rewrite.cli import serving
from tf_dtensor_rewrite.cli.location import Location


def server_flags(text):
    program, *words = shlex.split(text.splitlines()[-1])
    assert program == "tensorflow_model_server"
    return dict(word.removeprefix("--").split("=", 1) for word in words)


@pytest.mark.parametrize("backend", ["local", "raw_ops"])
def test_the_printed_command_names_a_config_that_loads_the_model(mlp, convert, backend):
    flags = ("--mesh=model=2@CPU:1,4", *MEGATRON[1:], f"--collectives={backend}")
    convert(mlp, *flags, name="Bob's $(models); x/7")
    given, x = server_flags(convert.printed.out), normal(2, 6).numpy()
    (version,) = Path(given["model_base_path"]).iterdir()
    config_file = Path(given["tensorflow_session_config_file"])
    assert (given["model_name"], version.name) == ("Bob's $(models); x", "7")
    new = serve_in_session(version, "serving_default", config_file, x=x)
    assert_same(new, serve_in_session(mlp, "serving_default", x=x))


def test_a_default_session_is_told_what_it_lacks(mlp, convert):
    path = convert(mlp, *MEGATRON)
    words = "Cannot assign a device for operation THIS_MODEL_NEEDS_4_CPU_DEVICES/.*config.pbtxt"
    session = tf.compat.v1.Session(graph=tf.Graph(), config=tf.compat.v1.ConfigProto())
    with session, pytest.raises(tf.errors.InvalidArgumentError, match=words):
        tf.compat.v1.saved_model.load(session, ["serve"], str(path))


def test_a_model_without_a_version_number_is_given_an_absolute_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = serving.instructions(Location.of("sharded/"))
    assert f"{tmp_path}/sharded-versions/1" in text
    assert server_flags(text)["model_base_path"] == f"{tmp_path}/sharded-versions"


def test_gpus_need_no_more_cpus():
    assert serving.count_cpus(["", "/device:GPU:7", "/job:localhost/device:CPU:0"]) == 1
