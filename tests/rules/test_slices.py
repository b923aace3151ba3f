"""Slices, their gradients and updates agree with TensorFlow, and move only what changes owner."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_dtensor_rewrite as dr
from tests.oracle import X4, XY, T, compare, grad, kinds, layout

R = tf.raw_ops
ROWS, ROW = T((16, 6), "x-"), 6 * 4
MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def index(value, dtype="int32"):
    return T(np.shape(value), dtype=dtype, value=value)


@st.composite
def tensors(draw, shape=None):
    """A tensor with a layout on the axes x and y."""
    shape = draw(st.lists(st.integers(1, 9), min_size=1, max_size=3)) if shape is None else shape
    dims = [""] * (len(shape) + 1)
    for axis in draw(st.permutations("xy")):
        dims[draw(st.integers(0, len(shape)))] += axis
    return T(tuple(shape), "".join(f"({dim})" if dim else "-" for dim in dims[:-1]))


@st.composite
def strided_slices(draw):
    """A tensor, and a specification with any masks, some of whose bounds come at run time."""
    x = draw(tensors())
    named = draw(st.integers(1, len(x.shape)))
    kinds = draw(
        st.lists(st.sampled_from(["range"] * 3 + ["index"]), min_size=named, max_size=named)
    )
    kinds += ["new"] * draw(st.integers(0, 2)) + ["ellipsis"] * draw(st.integers(0, 1))
    sizes, bounds, masks = list(x.shape), [], dict.fromkeys(MASKS, 0)
    for entry, kind in enumerate(draw(st.permutations(kinds))):
        stride = draw(st.sampled_from([1, 1, 2, 3, -1, -2]))
        begin, end = draw(st.integers(-11, 11)), draw(st.integers(-11, 11))
        marks = [name for name in MASKS[:2] if draw(st.booleans())]
        if kind == "ellipsis":
            del sizes[: len(x.shape) - named]
            marks += ["ellipsis_mask"] + [name for name in MASKS[3:] if draw(st.booleans())]
        elif kind == "new":
            marks += ["new_axis_mask"] + ["shrink_axis_mask"] * draw(st.integers(0, 1))
        elif (size := sizes.pop(0)) and kind == "index":
            begin, stride = draw(st.integers(-size, size - 1)), 1
            marks.append("shrink_axis_mask")
        bounds.append((begin, end, stride))
        for name in marks:
            masks[name] |= 1 << entry
    dtype = draw(st.sampled_from([tf.int32, tf.int64]))
    late = draw(st.sets(st.tuples(st.integers(0, len(bounds) - 1), st.integers(0, 2)), max_size=2))

    def spec(zero):
        def bound(entry, side):
            constant = tf.constant(bounds[entry][side], dtype)
            return constant + tf.cast(zero, dtype) if (entry, side) in late else constant

        vectors = [tf.stack([bound(e, side) for e in range(len(bounds))]) for side in range(3)]
        return dict(zip(("begin", "end", "strides"), vectors)) | masks

    return x, spec, R.StridedSlice(input=x.array(), **spec(0)).shape


meshes = st.sampled_from([XY, {"x": 3, "y": 2}, {"x": 4, "y": 1}])


@given(strided_slices(), meshes)
def test_a_strided_slice_and_its_gradient_agree_with_tensorflow(config, case, mesh):
    x, spec, _ = case

    def both(a, zero):
        taken = R.StridedSlice(input=a, **spec(zero))
        shape = tf.constant(x.shape, spec(zero)["begin"].dtype)
        return taken, R.StridedSliceGrad(shape=shape, dy=taken, **spec(zero))

    program = compare(both, x, index(0), mesh=mesh, config=config, tol=0)
    assert not [op for op in program.fallbacks if op.startswith("Strided")]


@given(strided_slices(), meshes, st.booleans(), st.data())
def test_an_update_agrees_with_tensorflow(config, case, mesh, in_place, data):
    x, spec, shape = case
    shape = [data.draw(st.sampled_from([size, size, size, 1])) for size in shape]
    value = data.draw(tensors(shape[data.draw(st.sampled_from([0, 0, 1, 9])) :]))

    def update(a, new, zero):
        if not in_place:
            return R.TensorStridedSliceUpdate(input=a, value=new, **spec(zero))
        R.ResourceStridedSliceAssign(ref=a.handle, value=new, **spec(zero))
        return a.read_value()

    x = T(x.shape, x.spec, variable=in_place)
    compare(update, x, value, index(0), mesh=mesh, config=config, tol=0)


@given(tensors(), meshes, st.data())
def test_a_box_and_its_gradient_agree_with_tensorflow(config, x, mesh, data):
    begin = [data.draw(st.integers(0, size)) for size in x.shape]
    sizes = [data.draw(st.integers(-1, size - start)) for size, start in zip(x.shape, begin)]
    late = data.draw(st.integers(-2, len(begin) - 1))

    def box(a, zero):
        starts = [tf.constant(n) + zero if dim == late else n for dim, n in enumerate(begin)]
        return tf.slice(a, tf.stack(starts), sizes)

    compare(lambda *a: (box(*a), grad(box)(*a)), x, index(0), mesh=mesh, config=config, tol=0)


@pytest.mark.parametrize(
    ("fn", "out", "rows"),
    [
        (lambda a, i: a[None, ..., 1:3], "-x-", 0),
        (lambda a, i: a[1::2], "x-", 0),
        (lambda a, i: a[:, i:], "x-", 0),
        (lambda a, i: a[:, :: i + 1], "x-", 0),
        (lambda a, i: a[0:16, i], "x", 0),
        (lambda a, i: tf.slice(a, tf.stack([i, i]) - 1, [16, 2]), "x-", 0),
        (lambda a, i: a[1:] - a[:-1], "x-", 1),
        (lambda a, i: a[1:, i], "x", 1 / 6),
        (lambda a, i: a[::-1], "x-", 4),
        (lambda a, i: a[5], "-", 1),
        (lambda a, i: a[-i], "-", 2 * 3 / 4),
        (lambda a, i: a[i, 2:], "-", 2 * 3 / 4 * 4 / 6),
        (grad(lambda a, i: a[::2]), "x-", 0),
        (grad(lambda a, i: a[:, i]), "x-", 0),
        (grad(lambda a, i: tf.slice(a, [0, i], [16, 2])), "x-", 0),
    ],
)
def test_a_slice_stays_sharded_and_moves_only_what_changes_owner(fn, out, rows):
    assert compare(fn, ROWS, index(1), out=out).bytes_per_device == rows * ROW


def test_a_cut_at_run_time_gathers_only_that_dimension():
    program = compare(lambda a, i: a[i:, 1:], T((8, 8), "xy"), index(3), mesh=XY, out="-y")
    assert [c.axes for c in program.collectives if c.kind == "all_gather"] == [("x",)]


def test_assigning_to_a_row_chosen_at_run_time_does_not_gather_the_variable():
    inputs = T((16, 6), "x-", variable=True), index(-3), T((6,))
    program = compare(lambda w, i, row: w[i].assign(row), *inputs, tol=0)
    assert program.bytes_per_device <= 2 * ROW
    assert not program.fallbacks


def test_a_layout_flows_back_through_a_slice():
    def sliced(a, b):
        return (a @ b)[:, 1:]

    whole = compare(sliced, T((16, 6)), T((6, 6))).flops_per_device
    assert compare(sliced, T((16, 6)), T((6, 6)), out="x-").flops_per_device < whole / 2


def test_an_update_takes_its_layout_from_the_value():
    def update(a, new):
        return R.TensorStridedSliceUpdate(input=a, begin=[1], end=[3], strides=[1], value=new)

    mesh = dr.Mesh(X4)
    result = dr.function(update)(T((4, 8)).sharded(mesh), T((2, 8), "-x").sharded(mesh))
    assert result.layout == layout("-x", mesh)


@pytest.mark.parametrize("value", [T(()), T((6,)), T((9, 6))])
def test_assigning_a_replicated_value_to_rows_moves_nothing(value):
    def assign(w, new):
        return w[2:11].assign(new)

    assert kinds(compare(assign, T((16, 6), "x-", variable=True), value, tol=0)) == []


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "bfloat16", "complex128", "string"])
def test_every_dtype_is_moved_bit_for_bit(config, dtype):
    def moves(a):
        return a[::-2], a[3], tf.pad(a, [[2, 1], [0, 0]], constant_values=a[0, 0]), tf.roll(a, 2, 0)

    compare(moves, T((7, 3), "x-", dtype), config=config, tol=0)


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, i: a[i],
        lambda a, i: tf.slice(a, [i, 0], [16, 2]),
        lambda a, i: tf.slice(a, [i, 0], [16, 6]),
        lambda a, i: tf.slice(a, [1, i], [3, 6]),
    ],
)
def test_a_bound_out_of_range_at_run_time_raises(fn):
    with pytest.raises(tf.errors.InvalidArgumentError):
        dr.function(fn)(ROWS.sharded(dr.Mesh(X4)), tf.constant(16))


def test_a_dimension_of_unknown_size_passes_through(config):
    def chosen(a, keep):
        rows = tf.gather(a, tf.where(keep)[:, 0])
        moved = [rows[:, 1:], rows[1:, ::-1], tf.roll(rows, 1, 1), tf.pad(rows, [[0, 0], [1, 2]])]
        return [*moved, tf.concat([rows, rows], 1), *tf.split(rows, 2, 1), tf.tile(rows, [2, 2])]

    keep = T((5,), dtype="bool", value=[1, 0, 1, 1, 0])
    program = compare(chosen, T((5, 8), "-x"), keep, config=config, tol=0)
    assert set(kinds(program)) == {"exchange"}
