"""Samples for images and for quantisation."""

import tensorflow as tf

from tests.oracle import T
from tests.rules.samples import raw, sample, sample_each, with_gradients

IMAGES = T((5, 4, 5, 3))


def fractions(*args):
    return [tf.sigmoid(arg) for arg in args]


sample_each("HSVToRGB RGBToHSV", IMAGES, prepare=fractions)
sample_each("AdjustHue AdjustSaturation AdjustContrastv2", IMAGES, prepare=lambda x: [x * x, 0.3])
sample_each("EncodePng", T(IMAGES.shape, dtype="uint8", high=255))

sample_each("ResizeArea", IMAGES, size=[3, 7])
for method, op in {
    "bicubic": "ResizeBicubic",
    "bilinear": "ResizeBilinear",
    "nearest": "ResizeNearestNeighbor",
    "lanczos3": "ScaleAndTranslate",
}.items():
    resize = with_gradients(lambda x, method=method: tf.image.resize(x, [6, 3], method))
    sample(f"{op} {op}Grad", resize, IMAGES)

sample(
    "CropAndResize CropAndResizeGradImage CropAndResizeGradBoxes",
    with_gradients(lambda x, boxes, i: tf.image.crop_and_resize(x, tf.sigmoid(boxes), i, [2, 3])),
    IMAGES,
    T((7, 4)),
    T((7,), dtype="int32", high=5),
    tol=1e-3,
)
sample(
    "DrawBoundingBoxes DrawBoundingBoxesV2",
    lambda x, boxes: [
        raw("DrawBoundingBoxes", x, tf.sigmoid(boxes)),
        raw("DrawBoundingBoxesV2", x, tf.sigmoid(boxes), [[1.0, 0.0, 1.0, 1.0]]),
    ],
    IMAGES,
    T((5, 2, 4)),
)
sample(
    "CombinedNonMaxSuppression",
    lambda boxes, scores: tuple(tf.image.combined_non_max_suppression(boxes, scores, 2, 3)),
    T((5, 6, 1, 4)),
    T((5, 6, 2)),
)
sample(
    "ImageProjectiveTransformV2 ImageProjectiveTransformV3",
    lambda x, t: [
        raw("ImageProjectiveTransformV2", x, t, [3, 4], interpolation="BILINEAR"),
        raw("ImageProjectiveTransformV3", x, t[:1], [3, 4], 0.5, interpolation="NEAREST"),
    ],
    IMAGES,
    T((5, 8)),
)

A, ENDS = T((7, 5)), T((5,))
quantization = tf.quantization
sample(
    "FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient",
    with_gradients(lambda a: quantization.fake_quant_with_min_max_args(a, -1, 1)),
    A,
)
sample(
    "FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsGradient",
    with_gradients(lambda a, e: quantization.fake_quant_with_min_max_vars(a, -e * e, e * e)),
    A,
    T((), value=0.9),
)
sample(
    "FakeQuantWithMinMaxVarsPerChannel FakeQuantWithMinMaxVarsPerChannelGradient",
    with_gradients(
        lambda a, e: quantization.fake_quant_with_min_max_vars_per_channel(a, -e * e, e * e)
    ),
    A,
    ENDS,
)
sample(
    "QuantizeV2 Dequantize",
    lambda a, e: [
        quantization.dequantize(*quantization.quantize(a, -1.0, 2.0, tf.qint8)),
        quantization.dequantize(
            *quantization.quantize(a, -e * e, e * e, tf.quint8, axis=1), axis=1
        ),
    ],
    A,
    ENDS,
)
sample(
    "QuantizeAndDequantizeV2 QuantizeAndDequantizeV3",
    lambda a, e: [
        raw("QuantizeAndDequantizeV2", a, 0.0, 0.0, num_bits=4),
        raw("QuantizeAndDequantizeV3", a, e, e, 4, range_given=False, axis=1),
    ],
    A,
    ENDS,
)
sample(
    "QuantizeAndDequantizeV4 QuantizeAndDequantizeV4Grad",
    with_gradients(lambda a, e: raw("QuantizeAndDequantizeV4", a, -e * e, e * e, range_given=True)),
    A,
    T((), value=0.9),
)
sample(
    "ExtractGlimpseV2",
    lambda x, centres: tf.image.extract_glimpse(x, [2, 3], tf.tanh(centres), noise="zero"),
    IMAGES,
    T((5, 2)),
)
