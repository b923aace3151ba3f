"""Makes a lowered graph take and return whole tensors, so that its callers need not change.

    f(x0, x1, w0, w1) -> y0, y1      ->      f(x, w0, w1) -> Concat(y0, y1), with x0 = Slice(x) ...

Inputs are cut and results are joined on the host. Weights stay in pieces.
"""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_dtensor_rewrite.cli.model import Converted, Feed, Source
from tf_dtensor_rewrite.collectives.backend import Backend
from tf_dtensor_rewrite.collectives.block import cut, resize
from tf_dtensor_rewrite.graph import Builder, Graph, Value
from tf_dtensor_rewrite.grappler_like.lower.lower_collectives import holders, ports
from tf_dtensor_rewrite.layouts import Layout, Shape
from tf_dtensor_rewrite.runtime import blocks

HOST = "/device:CPU:0"


def with_whole_tensors(
    lowered: Graph,
    program: Graph,
    backend: Backend,
    sources: Sequence[Source],
    shapes: Sequence[Shape | None],
) -> Converted:
    """The lowered graph with whole inputs and results. It is changed in place.

    Args:
        program: What it was lowered from.
        sources: One for each parameter of the program.
        shapes: The whole shape of each result.
    """
    before, after = Builder().on(HOST), Builder().on(HOST)
    given, made = iter(lowered.params), iter(lowered.results)
    feeds: dict[Value, Feed] = {}
    parts: dict[Value, Value] = {}
    for param, source in zip(program.params, sources, strict=True):
        own = {device: next(given) for device in ports(param, backend)}
        if source.is_in_pieces:
            feeds |= {value: Feed(source, device) for device, value in own.items()}
        else:
            feeds[whole := source.value.like()] = Feed(source)
            parts |= {v: _part(before, whole, source.layout, d) for d, v in own.items()}
    for node in lowered.nodes:
        node.inputs = [parts.get(value, value) for value in node.inputs]
    results = []
    for result, shape in zip(program.results, shapes, strict=True):
        own = {device: parts.get(v, v) for device, v in zip(ports(result, backend), made)}
        by_device = {device: own[holder] for device, holder in holders(result, backend).items()}
        results.append(_joined(after, by_device, result.layout, shape or ()))
    lowered.params, lowered.results = list(feeds), results
    lowered.nodes = before.nodes + lowered.nodes + after.nodes
    return Converted(lowered, list(feeds.values()))


def block_of(whole: tf.Tensor, feed: Feed) -> tf.Tensor:
    """The value of a weight's piece, padded with zeros."""
    layout, shape = feed.source.layout, tuple(whole.shape)
    if layout is None or not layout.axes:
        return whole
    extent = blocks.extents(layout, shape)[layout.mesh.devices.index(feed.device)]
    with blocks.on_host():
        return blocks.pad(tf.slice(whole, *extent), extent.sizes, layout.local_shape(shape))


def _part(b: Builder, whole: Value, layout: Layout | None, device: str) -> Value:
    """A device's padded block of an input."""
    if layout is None or not layout.axes:
        return whole
    place, local = layout.mesh.devices.index(device), layout.local_shape(whole.sizes)
    value = whole
    for dim, axes in enumerate(layout.dims):
        if axes:
            start = int(layout.mesh.index(axes)[place]) * local[dim]
            held = range(whole.sizes[dim])[start : start + local[dim]]
            value = resize(b, cut(b, value, {dim: held}), dim, local[dim])
    return value


def _joined(
    b: Builder, by_device: Mapping[str, Value], layout: Layout | None, shape: Shape
) -> Value:
    """The whole of a result, without padding."""
    if layout is None or not layout.axes:
        return next(iter(by_device.values()))
    parts = [by_device[layout.mesh.devices[i]] for i in layout.mesh.groups(layout.axes)[0]]
    for dim, count in reversed(list(enumerate(layout.counts))):
        parts = [b.concat(parts[i : i + count], dim) for i in range(0, len(parts), count)]
    return cut(b, parts[0], {dim: range(shape[dim]) for dim in layout.uneven_dims(shape)})
