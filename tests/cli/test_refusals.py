"""Bad input gives one message and a failing status, and leaves every file as it was."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from tests.cli.models import MEGATRON, signature
from tf_dtensor_rewrite import progress
from tf_dtensor_rewrite.cli import checkpoint
from tf_dtensor_rewrite.cli.location import Location
from tf_dtensor_rewrite.cli.staging import staged
from tf_dtensor_rewrite.grappler_like.pipeline import PASSES

X = 'node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }\n'


def node(name, op, *inputs):
    edges = " ".join(f'input: "{each}"' for each in inputs)
    dtype = 'attr { key: "T" value { type: DT_FLOAT } }'
    return f'node {{ name: "{name}" op: "{op}" {edges} {dtype} }}\n'


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--mesh=model=four"], "Bad --mesh=model=four"),
        (["--mesh=a=100000,b=100000"], "at most 4,096"),
        (["--mesh=a=2@CPU:0-2"], "need 2 devices"),
        (["--mesh=a=2", "--mesh=b=2"], "same name"),
        (["--mesh=a=2", "--layout=x"], "REGEX=SPECS"),
        (["--mesh=a=2", "--layout=*kernel=a,"], "not a regular expression"),
        (["--mesh=model=2", "--layout=x=modle,"], "Did you mean 'model'"),
        (["--mesh=a=2", "--layout=x=a,@b"], "No --mesh is named 'b'"),
        (["--mesh=a=2", "--layout=up/kernel=a"], "has rank 1, but 'up/kernel' has rank 2"),
        (["--mesh=a=2", "--layout=.*up/kernal=,a"], "Near names: up/kernel"),
        (["--mesh=a=2", "--layout=.*kernel=,a", "--layout=up.*=a,"], "both match 'up/kernel'"),
        (["--layout=x=a,"], "no mesh"),
        ([], "no mesh"),
        ([*MEGATRON, "--input_shape=y=8,6"], "no input 'y'"),
        ([*MEGATRON, "--input_shape=x=8,7"], "Only unknown sizes"),
        ([*MEGATRON, "--input_shape=x=8x6"], "NAME=8,128"),
        ([*MEGATRON, "--signatures=serving"], "Did you mean 'serving_default'"),
        ([*MEGATRON, "--uneven=error"], "size 10"),
        ([*MEGATRON, "--collectives=nccl"], "choose from"),
        (["--mesh=a=2@GPU:6-7", "--verify"], "lacks the devices"),
        (["--passes=prun"], "Did you mean 'prune'"),
        (["--meshh=a=2"], "Unknown command line flag 'meshh'"),
        (["stray"], "not a flag"),
        (["--flagfile=missing.flags"], "missing.flags"),
    ],
)
def test_a_bad_flag_is_named(mlp, refusal, flags, words):
    assert words in refusal(mlp, *flags)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        (X[:30], "truncated"),
        ("a,b\n1,2\n", "another kind of file"),
        (b"\x89PNG\r\n\x1a\n", "another kind of file"),
        (X + node("y", "Tanhh", "x"), "Unknown op type 'Tanhh'"),
        (X + node("y", "AddV2", "x", "z") + node("z", "Tanh", "y"), "cycle"),
        (X + node("yy", "Tanh", "x"), "Did you mean 'yy'"),
        ("node { " + 'attr { key: "a" value { func { ' * 5000, "Cannot parse"),
    ],
    ids=range(8),
)
def test_a_bad_graph_is_explained(tmp_path, refusal, content, words):
    (source := tmp_path / "in.pbtxt").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    assert words in refusal(source, "--outputs=y", "--mesh=a=2")


@pytest.mark.parametrize(
    "file", ["saved_model.pb", "variables/variables.index", "variables/variables.data-*"]
)
@pytest.mark.parametrize("is_missing", [False, True])
def test_a_damaged_saved_model_is_explained(mlp, tmp_path, refusal, file, is_missing):
    (path,) = shutil.copytree(mlp, tmp_path / "in").glob(file)
    path.unlink() if is_missing else path.write_bytes(path.read_bytes()[:100])
    assert file.split("/")[0] in refusal(tmp_path / "in", *MEGATRON)


def test_an_unknown_op_in_a_saved_model_is_named(mlp, tmp_path, refusal):
    file = shutil.copytree(mlp, tmp_path / "in") / "saved_model.pb"
    file.write_bytes(file.read_bytes().replace(b"Sigmoid", b"Sigmund"))
    assert "Unknown op type 'Sigmund'" in refusal(file.parent, *MEGATRON)


def test_the_wrong_kind_of_input_is_explained(mlp, tmp_path, refusal):
    assert "does not exist" in refusal(tmp_path / "nothing", *MEGATRON)
    assert "give its directory" in refusal(mlp / "saved_model.pb", *MEGATRON)
    (tmp_path / "in.pbtxt").write_text(X)
    assert "--outputs=x" in refusal(tmp_path / "in.pbtxt", *MEGATRON)


def test_a_path_that_tensorflow_takes_for_a_pattern_is_explained(mlp, tmp_path, refusal):
    source = shutil.copytree(mlp, tmp_path / "run[1]" / "in")
    assert "for a pattern" in refusal(source, *MEGATRON)
    assert "for a pattern" in refusal(mlp, *MEGATRON, f"--output={source.parent}/out")


def test_the_input_is_never_replaced(mlp, tmp_path, refusal):
    source = shutil.copytree(mlp, tmp_path / "models" / "in")
    (tmp_path / "link").symlink_to(source)
    for path in (source, source.parent, source / "variables", tmp_path / "link"):
        for flag in ("--output", "--report", "--dump_dir"):
            assert "input is never" in refusal(source, *MEGATRON, f"{flag}={path}", "--overwrite")


def test_only_overwrite_replaces_and_only_with_a_whole_model(
    mlp, tmp_path, convert, refusal, monkeypatch
):
    shutil.copytree(mlp, tmp_path / "out")
    assert "--overwrite" in refusal(mlp, *MEGATRON)

    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "replace", fill_the_disk)
        assert "No space" in refusal(mlp, *MEGATRON, "--overwrite")
    assert signature(convert(mlp, *MEGATRON, "--overwrite"))
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert "already converted" in refusal(tmp_path / "out", *MEGATRON, f"--output={tmp_path}/b")


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_overwrite_keeps_all_that_is_not_the_old_model(mlp, tmp_path, convert):
    old = shutil.copytree(mlp, tmp_path / "out")
    for name in "notes.txt", "v1/saved_model.pb", "assets.extra/warmup", "variables/mine.index":
        (old / name).parent.mkdir(exist_ok=True)
        (old / name).write_text(name)
    (old / "link").symlink_to(mlp)
    mine = {name: data for name, data in contents(old).items() if name not in contents(mlp)}
    (old / "variables" / "variables.data-00007-of-00008").touch()
    assert signature(convert(mlp, *MEGATRON, "--overwrite"))
    assert mine.items() <= contents(old).items() and len(mine) == 4
    assert (old / "link").readlink() == mlp
    assert not (old / "variables" / "variables.data-00007-of-00008").exists()


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--output=photos", "no SavedModel"),
        ("--output=missing/../photos", "no SavedModel"),
        ("--output=photos/cat", "is a file"),
        ("--output=weights", "input is never"),
        ("--output=nosuch://bucket/model", "scheme 'nosuch' not implemented"),
        ("--report=pipe", "not a regular file"),
        ("--report=run.flags", "a flag file"),
        ("--report=out/saved_model.pb", "would replace"),
        ("--report=out/variables/variables.index", "would replace"),
        ("--dump_dir=photos/cat", "is a file"),
    ],
)
def test_not_even_overwrite_loses_other_files(mlp, tmp_path, refusal, monkeypatch, flag, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "cat").write_text("cat")
    (tmp_path / "run.flags").write_text("--overwrite")
    os.mkfifo("pipe")
    source = shutil.copytree(mlp, tmp_path / "in", ignore=lambda *_: ["variables"])
    (source / "variables").symlink_to(shutil.copytree(mlp, tmp_path / "weights") / "variables")
    before = contents(tmp_path)
    assert words in refusal(source, *MEGATRON, "--flagfile=run.flags", flag)
    assert contents(tmp_path) == before


def test_what_appears_during_a_conversion_is_not_replaced(tmp_path):
    path = tmp_path / "plan.html"
    with (
        pytest.raises(ValueError, match="--overwrite"),
        staged(Location.of(path), overwrite=False) as new,
    ):
        new.write_text("ours")
        path.write_text("theirs")
    assert contents(tmp_path) == {path.relative_to(tmp_path): b"theirs"}


def test_a_long_conversion_shows_progress_at_any_path(mlp, tmp_path, convert, monkeypatch):
    monkeypatch.setattr(progress, "_SHORTEST_WAIT", 0.001)
    monkeypatch.setattr(progress, "_LONGEST_WAIT", 0.001)
    monkeypatch.setitem(PASSES, "check_tpu_kernels", lambda graph, _: time.sleep(0.2) or graph)
    source = shutil.copytree(mlp, tmp_path / "modèle un")
    convert(source, *MEGATRON, "--verify", f"--report={tmp_path}/là bas/plan.html", name="là bas")
    assert "Partitioning serving_default" in convert.printed.err
    assert "up/kernel" in (tmp_path / "là bas" / "plan.html").read_text()
    convert(source, *MEGATRON, "--quiet")
    assert convert.printed == ("", "")


def test_the_help_is_short_and_has_an_example():
    command = [sys.executable, "-m", "tf_dtensor_rewrite", "--help"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert len(text.splitlines()) < 35
    assert "tf-dtensor-rewrite --input=" in text and "--bf16_max_group_size=8" in text


def test_a_converted_model_is_not_converted_again(mlp, convert, refusal):
    assert "already converted" in refusal(convert(mlp, *MEGATRON, name="once"), "--mesh=a=2")
