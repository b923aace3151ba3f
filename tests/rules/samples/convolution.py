"""Samples for convolution, pooling and normalisation."""

import tensorflow as tf

from tests.oracle import T, grad
from tests.rules.samples import sample, with_gradients

R = tf.raw_ops
IMAGE, VOLUME, CHANNEL = T((3, 9, 7, 5)), T((3, 5, 6, 5, 3)), T((5,))
STRIDED = {"strides": [1, 2, 1, 1], "padding": "SAME"}
STRIDED_3D = {"strides": [1, 1, 2, 1, 1], "padding": "SAME"}
POOL, POOL_3D = {"ksize": [1, 3, 2, 1], **STRIDED}, {"ksize": [1, 2, 3, 2, 1], **STRIDED_3D}


sample(
    "Conv2D Conv2DBackpropInput Conv2DBackpropFilter",
    with_gradients(lambda x, w: R.Conv2D(input=x, filter=w / 8, **STRIDED)),
    IMAGE,
    T((3, 2, 5, 3)),
)
sample(
    "Conv3D Conv3DBackpropInputV2 Conv3DBackpropFilterV2",
    with_gradients(lambda x, w: R.Conv3D(input=x, filter=w / 8, **STRIDED_3D)),
    VOLUME,
    T((2, 3, 2, 3, 3)),
)
sample(
    "Conv",
    lambda x, w: R.Conv(input=x, filter=w, batch_dims=2, **STRIDED),
    VOLUME,
    T((3, 2, 3, 5)),
)
sample(
    "DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter",
    with_gradients(lambda x, w: tf.nn.depthwise_conv2d(x, w / 4, [1, 2, 2, 1], "SAME")),
    IMAGE,
    T((3, 3, 5, 2)),
)
sample(
    "Dilation2D Dilation2DBackpropInput Dilation2DBackpropFilter",
    with_gradients(lambda x, w: R.Dilation2D(input=x, filter=w, rates=[1, 1, 2, 1], **STRIDED)),
    IMAGE,
    T((3, 2, 5)),
)
sample("AvgPool AvgPoolGrad", with_gradients(lambda x: R.AvgPool(value=x, **POOL)), IMAGE)
sample("AvgPool3D AvgPool3DGrad", with_gradients(lambda x: R.AvgPool3D(input=x, **POOL_3D)), VOLUME)
sample(
    "MaxPool MaxPoolGrad MaxPoolGradGrad", grad(grad(lambda x: R.MaxPool(input=x, **POOL))), IMAGE
)
sample(
    "MaxPoolV2 MaxPoolGradV2 MaxPoolGradGradV2",
    grad(grad(lambda x: R.MaxPoolV2(input=x, **POOL))),
    IMAGE,
)
sample(
    "MaxPool3D MaxPool3DGrad MaxPool3DGradGrad",
    grad(grad(lambda x: R.MaxPool3D(input=x, **POOL_3D))),
    VOLUME,
)
sample(
    "MaxPoolWithArgmax MaxPoolGradWithArgmax",
    with_gradients(lambda x: tuple(R.MaxPoolWithArgmax(input=x, **POOL))),
    T((3, 5, 4, 2), "x---"),
)
sample(
    "ExtractImagePatches",
    lambda x: R.ExtractImagePatches(images=x, ksizes=[1, 3, 2, 1], rates=[1, 1, 2, 1], **STRIDED),
    IMAGE,
)
sample(
    "ExtractVolumePatches",
    lambda x: R.ExtractVolumePatches(input=x, ksizes=[1, 2, 3, 1, 1], **STRIDED_3D),
    VOLUME,
)
sample("LRN LRNGrad", with_gradients(lambda x: tf.nn.local_response_normalization(x, 2)), IMAGE)


def batch_norm(op, **attrs):
    def normalise(x, scale, offset, mean, variance):
        running = {"mean": tf.stop_gradient(mean), "variance": tf.stop_gradient(variance**2 + 1)}
        y, *moments = getattr(R, op)(x=x, scale=scale, offset=offset, **running, **attrs)
        return [tf.sin(y), *moments[:2]]

    return with_gradients(normalise), IMAGE, *[CHANNEL] * 4


sample("FusedBatchNorm FusedBatchNormGrad", *batch_norm("FusedBatchNorm"), tol=1e-3)
sample(
    "FusedBatchNormV2 FusedBatchNormGradV2",
    *batch_norm("FusedBatchNormV2", is_training=False),
    tol=1e-3,
)
sample(
    "FusedBatchNormV3 FusedBatchNormGradV3",
    *batch_norm("FusedBatchNormV3", exponential_avg_factor=0.25),
    tol=1e-3,
)
