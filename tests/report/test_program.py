import inspect

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr

MESH = dr.Mesh.abstract({"x": 4})


def spec(shape, *specs, mesh=MESH):
    return dr.TensorSpec(shape, tf.float32, dr.Layout(specs or [None] * len(shape), mesh))


def lower(fn, *args):
    return dr.function(tf.function(fn, autograph=False)).lower(*args)


def next_line():
    return f"test_program.py:{inspect.currentframe().f_back.f_lineno + 1}"


def total(x):
    """All-reduces 8 floats among 4 devices: 48 bytes."""
    return x * tf.reduce_sum(x, 0)


ROWS = spec([16, 8], "x", None)


def test_a_collective_tells_its_kind_axes_dtype_bytes_and_line():
    line = next_line()
    program = lower(lambda x: tf.reduce_sum(x, 0), ROWS)
    (only,) = program.collectives
    assert (only.kind, only.axes, only.dtype, only.bytes) == ("all_reduce", ("x",), tf.float32, 48)
    assert only.source.endswith(line)
    assert program.bytes_per_device == 48


@pytest.mark.parametrize(
    ("start", "test", "step", "trips"),
    [
        (0, lambda i: i < 5, 1, 5),
        (1, lambda i: i <= 7, 2, 4),
        (9, lambda i: i > 0, -3, 3),
        (0, lambda i: tf.greater(6, i), 1, 6),
    ],
)
def test_a_counted_loop_counts_for_every_trip(start, test, step, trips):
    def loop(x):
        return tf.while_loop(lambda i, x: test(i), lambda i, x: (i + step, total(x)), (start, x))[1]

    program = lower(loop, ROWS)
    assert program.bytes_per_device == 48 * trips
    assert [(c.bytes, c.runs) for c in program.collectives] == [(48, trips)]
    assert program.flops_per_device == trips * lower(total, ROWS).flops_per_device


def test_a_loop_that_data_ends_counts_once_and_says_so():
    def loop(x, t):
        return tf.while_loop(lambda x, t: t > 1, lambda x, t: (total(x), t / 2), (x, t))[0]

    program = lower(loop, ROWS, spec([]))
    assert program.bytes_per_device == 48
    assert "counts once" in str(program)


def test_only_the_costliest_branch_counts():
    def choose(x, t):
        return tf.cond(t > 0, lambda: total(x), lambda: total(total(x)))

    program = lower(choose, ROWS, spec([]))
    assert len(program.collectives) == 3
    assert program.bytes_per_device == 96


@pytest.mark.parametrize(("first", "shares"), [(4, 1), (3, 2)])
def test_a_device_in_two_meshes_pays_for_both(first, shares):
    one = spec([16, 8], "x", None, mesh=dr.Mesh({"x": 4}))
    other = dr.Mesh({"x": 4}, [f"CPU:{first + i}" for i in range(4)], name="other")
    both = lower(lambda x, y: (total(x), total(y)), one, spec([16, 8], "x", None, mesh=other))
    alone = lower(total, one)
    assert both.bytes_per_device == shares * 48
    assert both.flops_per_device == shares * alone.flops_per_device
    assert (both.peak_bytes_per_device > alone.peak_bytes_per_device) == (shares == 2)


@pytest.mark.parametrize("product", [tf.matmul, lambda a, b: tf.einsum("bmk,bkn->bmn", a, b)])
def test_a_product_costs_two_flops_a_term_of_the_block(product):
    program = lower(product, spec([3, 16, 8], None, "x", None), spec([3, 8, 5]))
    assert program.flops_per_device == 2 * 3 * 4 * 8 * 5


def test_a_convolution_and_each_of_its_gradients_cost_the_same():
    def step(x, w, g):
        y = tf.nn.conv2d(x, w, 1, "SAME")
        return y, tf.gradients(y, [x, w], g)

    program = lower(step, spec([2, 6, 6, 3]), spec([3, 3, 3, 5]), spec([2, 6, 6, 5]))
    assert program.flops_per_device == 3 * 2 * (2 * 6 * 6 * 5) * (3 * 3 * 3)


def test_moving_data_costs_no_flops():
    assert lower(lambda x: tf.tanh(tf.transpose(x))[None], ROWS).flops_per_device == 4 * 8


def test_memory_is_freed_after_its_last_reader():
    block = 4 * 8 * 4
    chain = lower(lambda x: tf.sin(tf.cos(tf.exp(tf.tanh(x)))), ROWS)
    assert chain.peak_bytes_per_device == 2 * block  # Each op writes over the result of the last.
    reversing = lower(lambda x: tf.reverse(tf.cos(tf.reverse(tf.tanh(x), [1])), [1]), ROWS)
    assert reversing.peak_bytes_per_device == 3 * block + 4  # The axis is a constant.
    kept = lower(lambda x: [tf.sin(x), tf.cos(x), tf.exp(x), tf.tanh(x)], ROWS)
    assert kept.peak_bytes_per_device == 5 * block


def test_a_variable_counts_once_by_its_piece():
    w = dr.Variable(tf.ones([16, 8]), dr.Layout(["x", None], dr.Mesh({"x": 4})))
    assert lower(lambda: tf.tanh(w)).peak_bytes_per_device == 2 * 4 * 8 * 4


def test_the_text_shows_layouts_and_the_costliest_line_first():
    def step(small, large):
        first = tf.reduce_sum(small, 0)
        return first, tf.reduce_max(large, 0)

    text = str(lower(step, ROWS, spec([16, 4096], "x", None)))
    lines = [f"test_program.py:{step.__code__.co_firstlineno + n}" for n in (1, 2)]
    assert text.index(lines[1]) < text.index(lines[0])
    assert "large  float32[16, 4096]  [x, -]" in text
    assert "x=4" in text and "Fallbacks: none" in text


def test_the_text_stays_short_for_a_large_program():
    tensors = {f"{'ab'[i % 2] * i}/kernel": spec([8, i], "x", None) for i in range(1, 150)}
    text = str(lower(lambda state: [tf.reduce_sum(x, 0) for x in state.values()], tensors))
    assert len(text.splitlines()) < 80
    assert max(map(len, text.splitlines())) < 140


def test_what_only_a_failed_check_would_show_is_not_counted():
    def checked(x):
        tf.debugging.assert_greater(x, 0.0)
        return x

    program = lower(checked, spec([4096, 1024], "x", None))
    assert [c.kind for c in program.collectives] == ["all_reduce"]
    assert program.bytes_per_device < 8 and not program.fallbacks
    assert program.peak_bytes_per_device < 2 * 4096 * 1024


def test_a_large_gather_for_a_fallback_warns_once_with_its_line(recwarn):
    line = next_line()
    fn = dr.function(tf.function(lambda x: [tf.io.serialize_tensor(t) for t in (x, -x)]))
    assert fn.lower(spec([8, 8], "x", None)).fallbacks == ["SerializeTensor"] * 2
    assert not recwarn
    for _ in range(2):
        str(fn.lower(spec([1024, 1024], "x", None)))
    (warning,) = recwarn
    assert line in str(warning.message) and "SerializeTensor" in str(warning.message)
