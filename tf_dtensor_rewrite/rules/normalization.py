"""Batch norm and local response norm. A sharded batch costs two sums for each channel."""

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.rules.notation import LETTERS
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule
from tf_dtensor_rewrite.targets.traits import traits_of

register_rule("LRN", "nhw_->nhw_")
register_rule("LRNGrad", "nhw_,nhw_,nhw_->nhw_")


@rule("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", any_rank=True)
def batch_norm(node: Node) -> Rule | None:
    if any(value.shape is None for value in node.inputs):
        return None
    image, others = _dims(node)
    # In training, the running mean and variance may be left empty.
    running = ["*" if value.shape == (0,) else "C" for value in node.inputs[3:]]
    return Rule(
        f"{image},C,C,{','.join(running)}->{image},C,C,C,C",
        reduction=None,
        awkward=others if node.attrs["is_training"] else "",
        decompose=_normalise,
    )


@rule("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3", any_rank=True)
def batch_norm_grad(node: Node) -> Rule | None:
    if any(value.shape is None for value in node.inputs[:5]):
        return None
    image, others = _dims(node)
    mapping = f"{image},{image},C,C,C->{image},C,C"
    return Rule(mapping, reduction=None, awkward=others, decompose=_gradients)


def _channel(node: Node) -> int:
    return 1 if node.attrs["data_format"].startswith("NC") else node.inputs[0].rank - 1


def _dims(node: Node) -> tuple[str, str]:
    """The image's term, and its factors other than the channel."""
    image = "".join("C" if d == _channel(node) else LETTERS[d] for d in range(node.inputs[0].rank))
    return image, image.replace("C", "")


class _Channels:
    """Moves between an image and vectors with an entry for each of its channels."""

    def __init__(self, b: Builder, node: Node, image: Value, dtype: tf.DType) -> None:
        self.b, self.channel = b, _channel(node)
        self.others = [dim for dim in range(image.rank) if dim != self.channel]
        self.count = b.cast(
            b.Prod(b.GatherV2(b.cast(b.shape(image), tf.int64), self.others, 0), 0), dtype
        )

    def sum(self, image: Value) -> Value:
        return self.b.Sum(image, self.others)

    def mean(self, total: Value) -> Value:
        return self.b.RealDiv(total, self.count)

    def spread(self, vector: Value) -> Value:
        for _ in self.others[self.channel :]:
            vector = self.b.ExpandDims(vector, -1)
        return vector


def _saves_inverse(node: Node) -> bool:
    """Whether the kernels pass 1 / sqrt(variance + epsilon) to the gradient, as cuDNN's do."""
    return bool(node.attrs["is_training"] and traits_of(node.mesh).batch_norm_saves_inverse)


def _normalise(
    b: Builder, node: Node, x: Value, scale: Value, offset: Value, *running: Value
) -> list[Value]:
    channels, wide = _Channels(b, node, x, scale.dtype), b.cast(x, scale.dtype)
    mean = channels.mean(channels.sum(wide))
    centred = b.Sub(wide, channels.spread(mean))
    variance = channels.mean(channels.sum(b.Square(centred)))
    inverse = b.Rsqrt(b.AddV2(variance, node.attrs["epsilon"]))
    y = b.AddV2(b.Mul(centred, channels.spread(b.Mul(inverse, scale))), channels.spread(offset))

    bessel = b.RealDiv(channels.count, b.Maximum(b.Sub(channels.count, 1), 1))
    moments = [mean, b.Mul(variance, bessel)]
    if (rate := node.attrs["exponential_avg_factor"]) != 1:
        moments = [
            b.AddV2(b.Mul(old, 1 - rate), b.Mul(new, rate)) for old, new in zip(running, moments)
        ]
    saved = [mean, inverse if _saves_inverse(node) else variance, b.const(0, scale.dtype)]
    return [b.cast(y, x.dtype), *moments, *saved][: len(node.outputs)]


def _gradients(
    b: Builder, node: Node, dy: Value, x: Value, scale: Value, mean: Value, saved: Value, *_: Value
) -> list[Value]:
    channels, dy = _Channels(b, node, x, scale.dtype), b.cast(dy, scale.dtype)
    inverse = saved if _saves_inverse(node) else b.Rsqrt(b.AddV2(saved, node.attrs["epsilon"]))
    centred = b.Sub(b.cast(x, scale.dtype), channels.spread(mean))
    d_offset, d_scale = channels.sum(dy), b.Mul(channels.sum(b.Mul(dy, centred)), inverse)
    if node.attrs["is_training"]:  # The mean and the variance depend on x too.
        slope = channels.spread(b.Mul(channels.mean(d_scale), inverse))
        dy = b.Sub(b.Sub(dy, channels.spread(channels.mean(d_offset))), b.Mul(centred, slope))
    dx = b.Mul(dy, channels.spread(b.Mul(scale, inverse)))
    unused = b.const(np.zeros(0), scale.dtype)
    return [b.cast(dx, x.dtype), d_scale, d_offset, unused, unused]
