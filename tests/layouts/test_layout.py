import pickle

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_dtensor_rewrite as dr

MESH = dr.Mesh({"data": 2, "model": 3})
TEXT = dr.Layout([("model", "data"), None], MESH).to_string()


def test_blocks_hold_the_ceiling_so_the_last_are_short_or_empty():
    layout = dr.Layout([("data", "model")], MESH)
    assert [box[0].stop - box[0].start for box in layout.blocks((7,))] == [2, 2, 2, 1, 0, 0]
    assert layout.local_shape((7,)) == (2,)


def test_the_first_of_several_axes_is_major():
    shards = dr.shard(np.arange(6), dr.Layout([("model", "data")], MESH)).shards
    assert [int(shard[0]) for shard in shards] == [0, 2, 4, 1, 3, 5]


@pytest.mark.parametrize(
    ("specs", "cause"),
    [
        (["modle"], "Unknown axis 'modle'.*Did you mean 'model'"),
        ([0], "Unknown axis 0"),
        ([[["data"]]], "Unknown axis"),
        (["data", "data"], "'data' is repeated"),
        ([("data", "data")], "'data' is repeated"),
        ("data", "one entry a dimension"),
        (None, "one entry a dimension"),
    ],
)
def test_bad_specs_are_refused(specs, cause):
    with pytest.raises(dr.LayoutError, match=cause):
        dr.Layout(specs, MESH)


@pytest.mark.parametrize(
    "use",
    [
        dr.shard,
        dr.Variable,
        dr.relayout,
        dr.copy_to_mesh,
        lambda x, layout: dr.TensorSpec(x.shape, x.dtype, layout),
        lambda x, layout: dr.function(lambda v: dr.relayout(v, layout))(x),
    ],
)
def test_a_layout_of_another_rank_is_refused(use):
    with pytest.raises(dr.LayoutError, match=r"has rank 1, but .* has rank 2"):
        use(tf.ones([2, 2]), dr.Layout(["data"], MESH))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (({"x": 64},), r"needs 64 devices.*configure_cpu_devices\(64\)"),
        (({"x": 2}, ["CPU:0"]), "need 2 devices, but 1"),
        (({"x": 2}, ["CPU:0", "CPU:0"]), "repeated"),
        (({"x": 2}, ["CPU:0", "GPU:0"]), "one type"),
        (({"x": 1}, ["first"]), "not a device"),
        (({"x": 0},), "positive integer"),
        (({"a b": 2},), "cannot name"),
        (([("x", 2), ("x", 2)],), "'x' is repeated"),
        ((4,), "map names to sizes"),
    ],
)
def test_a_bad_mesh_is_refused(arguments, cause):
    with pytest.raises(dr.MeshError, match=cause):
        dr.Mesh(*arguments)


@pytest.mark.parametrize(
    ("mesh", "cause"),
    [(dr.Mesh.abstract({"x": 1}), "abstract"), (dr.Mesh({"x": 1}, ["CPU:99"]), "CPU:99")],
)
def test_a_mesh_without_its_devices_holds_no_value(mesh, cause):
    with pytest.raises(dr.MeshError, match=cause):
        dr.shard([1.0], dr.Layout(["x"], mesh))


def test_devices_cannot_be_configured_after_tensorflow_has_started():
    dr.configure_cpu_devices(len(tf.config.list_logical_devices("CPU")))
    with pytest.raises(dr.MeshError, match=r"already started.*right after the imports"):
        dr.configure_cpu_devices(3)


@pytest.mark.parametrize(
    "mesh", [MESH, dr.Mesh.abstract({"data": 512, "model": 8}, name="pod"), dr.Mesh({})]
)
def test_strings_and_pickles_round_trip(mesh):
    layout = dr.Layout([tuple(mesh.axes)[::-1], None], mesh)
    assert dr.Layout.from_string(layout.to_string()) == layout == pickle.loads(pickle.dumps(layout))


@pytest.mark.parametrize("text", [None, 3, ["x"], b"x", ""])
def test_what_is_no_layout_string_is_refused(text):
    with pytest.raises(dr.LayoutError, match="Cannot parse"):
        dr.Layout.from_string(text)


@st.composite
def damaged(draw, text):
    junk = st.text("|,=:+/ -09xCPU\n", max_size=4) | st.text(max_size=3)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)) | st.integers(0, 70))
        text = text[:start] + draw(junk) + text[start + draw(st.integers(0, 8)) :]
    return text


@pytest.mark.parametrize(
    ("kind", "text"), [(dr.Layout, TEXT), (dr.Mesh, MESH.to_string())], ids=["layout", "mesh"]
)
@settings(max_examples=200)
@given(data=st.data())
def test_a_damaged_string_is_refused_or_means_something_that_round_trips(kind, text, data):
    try:
        parsed = kind.from_string(data.draw(damaged(text)))
    except (dr.LayoutError, dr.MeshError):
        return
    assert kind.from_string(parsed.to_string()) == parsed
