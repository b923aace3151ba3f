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


def test_a_flag_file_that_names_itself_is_refused(tmp_path):
    (file := tmp_path / "loop.flags").write_text(f"--flagfile={file}")
    with pytest.raises(ValueError, match="nest over 16"):
        flags.parse([f"--flagfile={file}"])
