"""Windows of every shape over blocks of every size, and what their halos cost."""

import random

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import XY, T, assert_holds, compare, grad, kinds
from tests.rules.samples import with_gradients

PLAIN = dr.Config(fuse=False)


@pytest.mark.parametrize("seed", range(12))
def test_any_window_gives_the_unsharded_values_and_gradients(seed):
    rng = random.Random(seed)
    width, stride = rng.choice([1, 2, 3, 5]), rng.choice([1, 2, 3])
    dilation = rng.choice([1, 2]) if stride == 1 else 1
    size = (width - 1) * dilation + rng.randint(1, 9)
    padding = ["SAME", "VALID", [[0, 0], [rng.randrange(width), width - 1], [1, 0], [0, 0]]][
        seed % 3
    ]
    strides, window = [1, stride, 1, 1], [1, width, 2, 1]

    def slide(x, w):
        convolved = tf.nn.conv2d(x, w / 4, strides, padding, dilations=[1, dilation, 1, 1])
        pools = [tf.nn.max_pool2d] + [tf.nn.avg_pool2d] * isinstance(padding, str)
        return [convolved, *(pool(x - 3, window, strides, padding) for pool in pools)]

    mesh, spec = rng.choice([({"x": 4}, "-x--"), ({"x": 3}, "-x--"), (XY, "-xy-")])
    inputs = T((2, size, 3, 2), spec), T((width, 2, 2, 3))
    fn = with_gradients(slide) if dilation == 1 else slide  # The CPU has no dilated gradients.
    program = compare(fn, *inputs, mesh=mesh, config=PLAIN, tol=1e-3)
    assert "all_gather" not in kinds(program)


def test_padding_takes_no_gradient_from_a_window_of_minus_infinity():
    """The oracle is eager TensorFlow. In a graph, oneDNN's kernel takes the place of MaxPoolGrad,
    and it loses the gradient of such a window in the padding: its results do not add up.
    """

    def pool(x, weights):
        attrs = {"ksize": [1, 3, 1, 1], "strides": [1] * 4, "padding": "SAME"}
        y = tf.raw_ops.MaxPool(input=x, **attrs)
        operands = {"orig_input": x, "orig_output": y, "grad": weights, **attrs}
        lowest = operands | {"orig_output": x}
        return y, tf.raw_ops.MaxPoolGrad(**operands), tf.raw_ops.MaxPoolGradGrad(**lowest)

    x, weights = T((1, 7, 2, 1), "-x--", value=float("-inf")), T((1, 7, 2, 1), "-x--")
    mesh = dr.Mesh({"x": 4})
    results = dr.function(pool)(x.sharded(mesh), weights.sharded(mesh))
    for got, want in zip(results, pool(x.plain(), weights.plain()), strict=True):
        assert_holds(got, want)
    assert results[1].numpy().sum() == pytest.approx(weights.array().sum(), abs=1e-5)


def test_a_convolution_moves_only_its_halos(config):
    image, kernel = T((1, 16, 8, 4), "-x--"), T((3, 3, 4, 4))
    program = compare(lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"), image, kernel, config=config)
    assert kinds(program) == ["exchange"]
    assert program.bytes_per_device == 2 * 8 * 4 * 4


def test_windows_that_stay_inside_their_blocks_need_no_communication():
    program = compare(
        with_gradients(lambda x: tf.nn.max_pool2d(x, 2, 2, "SAME")), T((1, 16, 4, 2), "-x--")
    )
    assert not kinds(program)


def test_a_sharded_batch_costs_only_the_sum_of_the_filter_gradient():
    convolve = grad(lambda x, w: tf.nn.conv2d(x, w / 4, 2, "SAME"))
    program = compare(convolve, T((7, 5, 5, 2), "x---"), T((3, 3, 2, 4)), tol=1e-3)
    assert kinds(program) == ["all_reduce"]


@pytest.mark.parametrize(
    ("groups", "image", "kernel"),
    [(4, "---x", "---x"), (3, "---x", "---y"), (2, "---(xy)", "--yx"), (2, "-y-x", "---(xy)")],
)
def test_a_grouped_convolution_keeps_its_groups_apart(groups, image, kernel):
    inputs = T((2, 5, 4, 2 * groups), image), T((3, 2, 2, 4 * groups), kernel)
    program = compare(lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"), *inputs, mesh=XY)
    assert groups != 4 or not kinds(program)


def test_channels_may_come_first():
    def slide(x, w):
        return tf.nn.conv2d(x, w, [1, 1, 2, 1], "SAME", "NCHW")

    # The CPU has no kernel for this format, so only the plan can be checked.
    mesh, inputs = dr.Mesh(XY), (T((2, 4, 8, 5), "-yx-"), T((3, 3, 4, 2), "--y-"))
    program = dr.function(slide, mesh=mesh).lower(*(each.sharded(mesh) for each in inputs))
    halo, total = program.collectives
    assert (halo.kind, halo.axes[-1], halo.bytes) == ("exchange", "x", 2 * 2 * 5 * 4)
    assert (total.kind, total.axes) == ("all_reduce", ("y",))


def test_a_batch_of_unknown_size_has_halos_too():
    def slide(x, w, keep):
        def layers(x, w):
            return tf.nn.avg_pool2d(tf.nn.conv2d(x, w / 4, 2, "SAME"), 3, 1, "SAME")

        images = tf.gather(x, tf.where(keep)[:, 0])
        return with_gradients(layers)(images, w)

    keep = T((3,), dtype="bool", value=[True, False, True])
    program = compare(slide, T((3, 13, 4, 2), "-x--"), T((3, 3, 2, 2)), keep, tol=1e-3)
    assert "exchange" in kinds(program)


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
def test_batch_norm_communicates_only_sums_for_each_channel(data_format):
    def normalise(x, scale, offset):
        y, *moments = tf.compat.v1.nn.fused_batch_norm(x, scale, offset, data_format=data_format)
        return [tf.sin(y), *moments]

    inputs = T((7, 3, 3, 3), "x---"), T((3,)), T((3,))
    program = compare(with_gradients(normalise), *inputs, config=PLAIN, tol=1e-3)
    assert set(kinds(program)) == {"all_reduce"}
    assert program.bytes_per_device <= 4 * 1.5 * 3 * 4


@pytest.mark.parametrize("spec", ["-x--", "--x-"])
def test_a_dilation_whose_window_steps_over_the_image_gives_the_unsharded_gradient(spec):
    def dilate(x, w):
        return tf.nn.dilation2d(x, w, [1, 2, 1, 1], "SAME", "NHWC", [1, 1, 2, 1])

    compare(with_gradients(dilate), T((3, 9, 1, 5), spec), T((3, 2, 5)))
