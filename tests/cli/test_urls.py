"""Paths on TensorFlow's other file systems. ram:// is one that cannot rename a directory."""

import io
import itertools
import os
import uuid

import numpy as np
import pytest
import tensorflow as tf

from tests.cli.models import MEGATRON, assert_same, normal, signature
from tf_dtensor_rewrite.cli import flags
from tf_dtensor_rewrite.cli.location import Location
from tf_dtensor_rewrite.cli.main import main
from tf_dtensor_rewrite.cli.staging import staged

OLD = {
    "saved_model.pb": b"old graph",
    "variables/variables.index": b"old index",
    "variables/variables.data-00001-of-00002": b"old weights",
    "assets/words": b"old words",
}
NEW = {
    "saved_model.pb": b"new graph",
    "variables/variables.index": b"new index",
    "variables/variables.data-00000-of-00001": b"new weights",
    "assets/words": b"new words",
}
OTHERS = {"notes": b"mine", "assets.extra/warmup": b"mine too"}


@pytest.fixture
def bucket():
    (bucket := Location.of(f"ram://{uuid.uuid4().hex}")).mkdir()
    yield bucket
    bucket.remove()


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir()
        (folder / name).write_bytes(data)


def contents(folder):
    return {str(file): (folder / file).read_bytes() for file in folder.files()}


def test_every_path_may_be_a_url(mlp, bucket):
    extra = {"assets.extra/a/warmup": b"kept", "assets/unused": b"kept too"}
    fill(bucket / "in", contents(Location.of(mlp)) | extra)
    fill(bucket / "out", OLD | OTHERS)
    fill(bucket, {"run.flags": "\n".join([*MEGATRON[:2], f"--input {bucket}/in/"]).encode()})
    with tf.io.gfile.GFile(f"{bucket}/x.npz", "wb") as file:
        file.write(npz(x=normal(3, 6)))
    paths = {"output": "out", "report": "plan.html", "dump_dir": "dumps", "flagfile": "run.flags"}
    paths |= {"save_layouts": "kept.flags", "verify_inputs": "x.npz"}
    arguments = [f"--{flag}={bucket}/{name}" for flag, name in paths.items()]
    assert main([*arguments, "--layout=auto", "--overwrite", "--debug"]) == 0
    assert_same(signature(bucket / "out")(x=normal(2, 6)), signature(mlp)(x=normal(2, 6)))
    assert (extra | OTHERS).items() <= contents(bucket / "out").items()
    assert b"up/kernel" in (bucket / "plan.html").read_bytes()
    assert b"--layout=up/kernel=,model" in (bucket / "kept.flags").read_bytes()
    assert b"MatMul" in (bucket / "dumps/001_inline_calls.pbtxt").read_bytes()
    assert {child.name for child in bucket.children()} == {"in", *paths.values()}


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def test_a_graph_def_may_be_at_a_url(bucket):
    with tf.Graph().as_default() as graph:
        tf.matmul(tf.compat.v1.placeholder(tf.float32, [2, 4], "x"), np.eye(4, dtype="f"), name="y")
    fill(bucket, {"in.pb": graph.as_graph_def().SerializeToString(), "out.pbtxt": b"old"})
    paths = f"--input={bucket}/in.pb", f"--output={bucket}/out.pbtxt", "--overwrite"
    assert main([*paths, "--outputs=y", "--mesh=a=2", "--layout=x=a,", "--verify", "--debug"]) == 0
    assert b"CPU:1" in contents(bucket)["out.pbtxt"] and len(contents(bucket)) == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--output={}/in/", "--overwrite"], "input is never"),
        (["--output={}//in/variables", "--overwrite"], "input is never"),
        (["--output={}", "--overwrite"], "input is never"),
        (["--output={}/photos", "--overwrite"], "no SavedModel"),
        (["--output={}/model"], "--overwrite"),
        (["--report={}/photos/cat"], "--overwrite"),
        (["--input={}/nothing"], "does not exist"),
        (["--flagfile={}/nothing"], "Cannot read the flag file"),
    ],
)
def test_the_guards_hold_at_a_url(bucket, refusal, flags, words):
    fill(bucket, {"in/saved_model.pb": b"a", "model/saved_model.pb": b"b", "photos/cat": b"c"})
    before = contents(bucket)
    assert words in refusal(bucket / "in", *MEGATRON, *(flag.format(bucket) for flag in flags))
    assert contents(bucket) == before


def test_a_file_url_is_the_local_path(mlp, refusal):
    for url in (f"file://{mlp}", f"file://localhost{mlp}"):
        assert "input is never" in refusal(mlp, *MEGATRON, f"--output={url}", "--overwrite")


def test_a_model_may_fill_a_bucket(bucket):
    for _ in range(2):
        with staged(bucket, overwrite=True) as new:
            assert new.path.is_relative_to(bucket.path)
            fill(new, NEW)
        assert contents(bucket) == NEW


def failing_rename(at, when, *, recovers, watch):
    """A rename by copying and deleting, whose call number `at` fails."""
    calls = itertools.count()

    def rename(source, target, overwrite):
        call = next(calls)
        if call > at and not recovers:
            raise tf.errors.UnavailableError(None, None, "Still down.")
        if call != at or when != "before":
            tf.io.gfile.copy(source, target, overwrite)
        if call != at or when == "after":
            tf.io.gfile.remove(source)
        watch()
        if call == at:
            raise tf.errors.UnavailableError(None, None, "The store is down.")

    return rename


@pytest.mark.parametrize("recovers", [True, False])
@pytest.mark.parametrize("when", ["before", "between", "after"])
def test_a_move_that_fails_at_any_point_loses_nothing(bucket, monkeypatch, when, recovers):
    for at in range(len(OLD) + len(NEW)):
        home = bucket / str(at)
        fill(out := home / "out", OLD | OTHERS)

        def never_half_a_model(out=out):
            found = contents(out)
            assert "saved_model.pb" not in found or found in (OLD | OTHERS, NEW | OTHERS)

        rename = failing_rename(at, when, recovers=recovers, watch=never_half_a_model)
        monkeypatch.setattr(tf.io.gfile, "rename", rename)
        with pytest.raises(OSError, match="is down") as error, staged(out, overwrite=True) as new:
            fill(new, NEW)
        *asides, _ = reversed(home.children())
        assert all(str(aside) in str(error.value) for aside in asides)
        if recovers:
            assert contents(out) == OLD | OTHERS and not asides
        else:
            assert (OLD | OTHERS).items() <= (contents(out) | contents_of(asides)).items()


def contents_of(folders):
    return {name: data for folder in folders for name, data in contents(folder).items()}


def test_a_flag_file_may_be_a_pipe():
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as file:
            file.write(b"--mesh=a=2")
        assert flags.parse([f"--flagfile=/dev/fd/{reader}"]).mesh == ["a=2"]


def test_a_path_through_a_link_leads_where_the_guards_look(tmp_path):
    fill(Location.of(tmp_path), {"file": b"beside the link", "far/file": b"far", "far/in/a": b""})
    (tmp_path / "link").symlink_to(tmp_path / "far" / "in")
    assert Location.of(tmp_path / "link/../file").read_bytes() == b"far"


def test_a_failure_to_clean_up_does_not_hide_the_cause(bucket, monkeypatch):
    def down(*_):
        raise tf.errors.UnavailableError(None, None, "The store is down.")

    with monkeypatch.context() as patch:
        patch.setattr(tf.io.gfile, "rmtree", down)
        with pytest.raises(ValueError, match="the cause"), staged(bucket / "out", overwrite=False):
            raise ValueError("the cause")


def test_removing_a_directory_does_not_follow_its_links(tmp_path):
    fill(Location.of(tmp_path), {"mine/notes": b"mine", "scratch/file": b""})
    (tmp_path / "scratch" / "link").symlink_to(tmp_path / "mine")
    Location.of(tmp_path / "scratch").remove()
    assert contents(Location.of(tmp_path)) == {"mine/notes": b"mine"}
