import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_dtensor_rewrite as dr
from tf_dtensor_rewrite.cli import flags
from tf_dtensor_rewrite.cli.syntax import parse_input_shape, parse_layout, parse_mesh

MESHES = [parse_mesh("a=2,b=2,c=1"), parse_mesh("two:a=2@GPU:2-3")]
TOKENS = ["a", "b", "two", "GPU", "cpu", "2", "0", "4", "9" * 30, "...", *"=,+@:-*([\\| \n²é"]
NOISE = st.lists(st.sampled_from(TOKENS), max_size=12).map("".join) | st.text(max_size=20)
AXES = st.dictionaries(st.sampled_from(["x", "data", "modèle"]), st.integers(1, 4), min_size=1)


@st.composite
def damaged(draw, text):
    start = draw(st.integers(0, len(text)))
    return text[:start] + draw(NOISE) + text[draw(st.integers(start, len(text))) :]


@settings(max_examples=150)
@given(NOISE | damaged("two:a=2,b=2@GPU:0-2,5"))
def test_any_text_is_a_mesh_or_a_mesh_error(text):
    with contextlib.suppress(dr.MeshError):
        mesh = parse_mesh(text)
        assert dr.Mesh.from_string(mesh.to_string()) == mesh


@settings(max_examples=150)
@given(NOISE | damaged(".*kernel=a+b,,c") | damaged("x=a,...@two"))
def test_any_text_is_a_layout_or_a_layout_error(text):
    with contextlib.suppress(dr.LayoutError):
        layout = parse_layout(text, MESHES).layout
        assert dr.Layout.from_string(layout.to_string()) == layout


@given(AXES, st.integers(0, 9))
def test_a_mesh_reads_back_as_it_was_written(axes, first):
    size = dr.Mesh.abstract(axes).size
    text = ",".join(f"{axis}={n}" for axis, n in axes.items())
    assert parse_mesh(text) == dr.Mesh(axes, [f"CPU:{i}" for i in range(size)])
    gpus = [f"GPU:{first + i}" for i in range(size)]
    assert parse_mesh(f"m:{text}@GPU:{first}-{first + size - 1}") == dr.Mesh(axes, gpus, name="m")


@given(st.permutations("abc,,"))
def test_a_layout_reads_back_as_it_was_written(letters):
    dims = [tuple(part) for part in "".join(letters).split(",")]
    flag = parse_layout("(?=w).*=" + ",".join(map("+".join, dims)), MESHES)
    assert flag.layout_of("w", (4, 4, 4)) == dr.Layout(dims, MESHES[0])


def test_dots_leave_the_other_dimensions_unsharded():
    flag = parse_layout("x=a,...@two", MESHES)
    assert flag.layout_of("x", (4, 4, 4)) == dr.Layout(["a", None, None], MESHES[1])


def test_an_input_shape_may_leave_sizes_open():
    assert parse_input_shape("x:0=8, ?,-1,3") == ("x", (8, None, None, 3))


def test_a_flag_file_may_come_from_any_editor(tmp_path):
    lines = ["--mesh=a=2  # Two.", "", " // Remark", r"--layout='w\d=a,'", "--input my café"]
    (file := tmp_path / "à moi.flags").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    values = flags.parse(["--flagfile", str(file), "--mesh=b:b=2"])
    assert (values.mesh, values.layout, values.input) == (["a=2", "b:b=2"], [r"w\d=a,"], "my café")


def parsed(tmp_path, text):
    (tmp_path / "f").write_text(text)
    return flags.parse([f"--flagfile={tmp_path / 'f'}"])


@pytest.mark.parametrize(
    "text",
    [
        "--mesh = m : a = 2, b = 2 @ CPU : 0 - 3\n--layout = w\\d = a, b\n--verify\n--output = o",
        "--mesh=m:a=2,b=2 --layout=w\\d=a,b --verify --output=o  #where it goes",
        "--mesh m:a=2,b=2\t--layout 'w\\d=a,b' -verify --output o // it's here",
        "$ tf-dtensor-rewrite \\\n  --mesh=m:a=2,b=2 \\\n"
        "  --layout=w\\d=a,b\\\n--verify --output=o \\",
        "--mesh=m:a=2,\\\n  b=2 \\  # 2 by 2\n# --quiet \\\n"
        "--layout \\\n w\\d=a,b\n--verify\n--output\no",
        '"--mesh=m:a=2,b=2" \'--layout=w\\d=a,b\'\n--verify true\n--output="o" #1 "choice"',
        "--mesh=\u201cm:a=2,b=2\u201d \u2014verify\n--layout='w\\d'=a,b\n\u2013output\xa0o",
    ],
)
def test_a_flag_file_means_the_same_however_it_is_typed(tmp_path, text):
    values = parsed(tmp_path, text)
    (mesh,) = map(parse_mesh, values.mesh)
    (layout,) = (parse_layout(each, [mesh]) for each in values.layout)
    assert mesh == parse_mesh("m:a=2,b=2")
    assert (layout.pattern.pattern, layout.layout.specs) == (r"w\d", ("a", "b"))
    assert (values.output, values.verify, values.quiet) == ("o", True, False)


@pytest.mark.parametrize(
    ("typed", "path"),
    [
        ("=my model -v2", "my model -v2"),
        ("=run#2/a--b", "run#2/a--b"),
        ("=Bob's and Al's  # it's theirs", "Bob's and Al's"),
        ("='Bob's model'", "Bob's model"),
        ('=my "best" model', 'my "best" model'),
        ('="a # b --quiet " # c', "a # b --quiet "),
        ('=models/"a b"/1', "models/a b/1"),
        (" //server/model", "//server/model"),
        (r"=C:\models\new", r"C:\models\new"),
    ],
)
def test_a_path_in_a_flag_file_keeps_its_characters(tmp_path, typed, path):
    assert parsed(tmp_path, f"--input{typed}").input == path


@pytest.mark.parametrize(
    ("line", "words"), [("--output=run #2", "comment or a part"), ("--output='run", "not closed")]
)
def test_an_ambiguous_line_is_named(tmp_path, line, words):
    with pytest.raises(ValueError, match=f"line 2 .*{words}"):
        parsed(tmp_path, f"--verify\n{line}")


def test_a_flag_file_that_names_itself_is_refused(tmp_path):
    (file := tmp_path / "loop.flags").write_text(f"--flagfile={file}")
    with pytest.raises(ValueError, match="nest over 16"):
        flags.parse([f"--flagfile={file}"])
