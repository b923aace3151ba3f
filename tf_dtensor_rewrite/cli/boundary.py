"""Makes a lowered graph take and return whole tensors, so that its callers need not change.

    f(x0, x1, w0, w1) -> y0, y1      ->      f(x, w0, w1) -> Concat(y0, y1), with x0 = Slice(x) ...

Inputs are cut and results are joined on the host. Weights stay in pieces. Sizes that the program
has to be told are measured on the inputs.
"""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_dtensor_rewrite.cli.model import Converted, Feed, Source
from tf_dtensor_rewrite.collectives.backend import Backend
from tf_dtensor_rewrite.collectives.block import block_length, cut, lengthen, resize, window
from tf_dtensor_rewrite.graph import Builder, Graph, Value
from tf_dtensor_rewrite.grappler_like.lower.lower_collectives import holders, ports
from tf_dtensor_rewrite.layouts import Layout, Shape
from tf_dtensor_rewrite.layouts.sizes import Size, Symbol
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
        sources: One for each parameter of the program, but for those that hold sizes.
        shapes: The whole shape of each result.
    """
    before, after = Builder().on(HOST), Builder().on(HOST)
    given, made = iter(lowered.params), iter(lowered.results)
    feeds: dict[Value, Feed] = {}
    wholes = {source: source.value.like() for source in sources}
    before.symbols = after.symbols = _measured(before, wholes)
    parts = {next(given): before.symbols[p.symbol] for p in program.params if p.symbol}
    for param, source in zip([p for p in program.params if not p.symbol], sources, strict=True):
        own = {device: next(given) for device in ports(param, backend)}
        if source.is_in_pieces:
            feeds |= {value: Feed(source, device) for device, value in own.items()}
        else:
            feeds[wholes[source]] = Feed(source)
            parts |= {v: _part(before, wholes[source], source, d) for d, v in own.items()}
    for node in lowered.nodes:
        node.inputs = [parts.get(value, value) for value in node.inputs]
    results = []
    for result, shape in zip(program.results, shapes, strict=True):
        own = {device: parts.get(v, v) for device, v in zip(ports(result, backend), made)}
        by_device = {device: own[holder] for device, holder in holders(result, backend).items()}
        results.append(_joined(after, by_device, result.layout, shape or ()))
    lowered.params, lowered.results = list(feeds), results
    lowered.targets += [node for node in before.nodes if node.op == "Assert"]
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


def _measured(b: Builder, wholes: Mapping[Source, Value]) -> dict[Symbol, Value]:
    """The value of each symbol. Reading it raises if the dimensions that have it differ."""
    found: dict[Symbol, list[tuple[str, Value]]] = {}
    for source, whole in wholes.items():
        sizes = b.Unpack(b.Shape(whole), num=whole.rank) if source.value.symbolic else ()
        for dim, (size, measured) in enumerate(zip(source.value.dims, sizes)):
            for symbol in size.symbols if isinstance(size, Size) else ():
                found.setdefault(symbol, []).append((f"{dim} of {source.name}", measured))
    values = {}
    for symbol, ((name, value), *others) in found.items():
        for other_name, other in others:
            text = (
                f"This model was converted for one size in the dimensions {name} and {other_name}:"
            )
            b.Assert(b.Equal(value, other), [b.const(text.encode(), tf.string), value, other])
            check = b.nodes[-1]
            value = b.Identity(value)
            b.nodes[-1].controls = (check,)
        values[symbol] = value
    return values


def _part(b: Builder, whole: Value, source: Source, device: str) -> Value:
    """A device's padded block of an input."""
    if (layout := source.layout) is None or not layout.axes:
        return whole
    place, local = layout.mesh.devices.index(device), layout.local_shape(whole.sizes)
    value = whole
    for dim, axes in enumerate(layout.dims):
        index = int(layout.mesh.index(axes)[place])
        if axes and local[dim] is None:
            size = source.value.dims[dim]
            length, end = block_length(b, size, layout.counts[dim]), b.size(size)
            begin = b.Minimum(b.Mul(length, index), end)
            count = b.Minimum(b.Sub(end, begin), length)
            value = lengthen(b, window(b, value, dim, begin, count), dim, b.Sub(length, count))
        elif axes:
            start = index * local[dim]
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
    whole, uneven = parts[0], layout.uneven_dims(shape)
    for dim in (dim for dim in uneven if isinstance(shape[dim], Size)):
        whole = window(b, whole, dim, 0, b.size(shape[dim]))
    return cut(b, whole, {d: range(shape[d]) for d in uneven if not isinstance(shape[d], Size)})
