"""Convolution and pooling with their gradients, sharded by batch, by channel and in space.

An op is described by the roles of its operands and of its result: `x` is the image, `y` has an item
for each position of the window, `w` is the filter, and `s` holds the shape of the result.
"""

import dataclasses
import functools
import math
import string
from collections.abc import Sequence
from typing import Any

from tf_dtensor_rewrite.collectives.block import Block, identity
from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.layouts import Shape
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule
from tf_dtensor_rewrite.rules.site import Site, run_on_blocks
from tf_dtensor_rewrite.rules.window import Spans, Window, crop, fetch

_ROLES = {
    "xw->y": "Conv Conv2D Conv3D DepthwiseConv2dNative Dilation2D",
    "swy->x": "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
    "xsy->w": "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
    "xwy->x": "Dilation2DBackpropInput",
    "xwy->w": "Dilation2DBackpropFilter",
    "x->y": "AvgPool AvgPool3D MaxPool MaxPool3D MaxPoolV2 "
    "ExtractImagePatches ExtractVolumePatches",
    "sy->x": "AvgPoolGrad AvgPool3DGrad",
    "xyy->x": "MaxPoolGrad MaxPool3DGrad MaxPoolGradV2",
    "xyx->y": "MaxPoolGradGrad MaxPool3DGradGrad MaxPoolGradGradV2",
}


@dataclasses.dataclass(frozen=True)
class _Geometry:
    """How an op slides over its image.

    Attributes:
        channel: The dimension of the image that holds the channels.
        windows: By dimension of the image; none if the op cannot be divided in space.
    """

    operands: str
    result: str
    channel: int
    windows: dict[int, Window]


def _windowed(node: Node, operands: str, result: str) -> Rule | None:
    shapes = {role: value.sizes for role, value in zip(operands, node.inputs)}
    shapes[result] = node.output.sizes
    attrs = dict(node.attrs)
    if "strides" not in attrs:  # MaxPoolV2 and its gradients take them as operands.
        attrs["ksize"], attrs["strides"] = (value.tolist() for value in node.inputs[-2:])
    data_format, rank = attrs.get("data_format", ""), len(shapes["x"])
    if attrs["strides"] is None or attrs.get("ksize", ()) is None or "VECT" in data_format:
        return None
    count = len(attrs["strides"]) - 2  # Of the spatial dimensions.
    is_channels_first = data_format.startswith(("NC", "CHANNELS_FIRST"))
    channel = rank - count - 1 if is_channels_first else rank - 1
    spatial = [dim for dim in range(rank - count - 1, rank) if dim != channel]
    # Attributes have an entry for each dimension, but only one for all those of the batch.
    entries = [dim - (rank - count - 2) for dim in spatial]
    widths = attrs.get("ksize") or attrs.get("ksizes")
    across = [n for key in (widths, attrs["strides"]) for n in _others(key or (), entries)]
    sizes = [*shapes.get("w", ()), shapes["x"][channel]]
    if not all(sizes) or any(n != 1 for n in across):
        return None  # A size is unknown, or the window slides across the batch or the channels.

    widths = [widths[entry] for entry in entries] if widths else shapes["w"][:count]
    windows = {
        dim: _window(attrs, entry, shapes["x"][dim], shapes["y"][dim], width)
        for dim, entry, width in zip(spatial, entries, widths)
        if all(shapes[role][d] for role in "xy" for d in spatial)
    }
    if node.op.startswith("Dilation") and any(
        attrs["rates"][d] > w.size for d, w in windows.items()
    ):
        windows = {}  # A window may step over the whole image. Its gradient then goes to an edge.
    channels = _channels(node.op, shapes["x"][channel], shapes.get("w", ()))
    # Width, height and depth are w, h and d. The batch is n, and then capitals if it has more.
    names = dict(zip(spatial[::-1], "whd" if windows else "___"))
    batch_names = "n" + string.ascii_uppercase
    dims = [names.get(dim, batch_names[dim]) for dim in range(rank)]
    terms = {
        role: "".join([*dims[:channel], channels[role], *dims[channel + 1 :]]) for role in "xy"
    }
    terms |= {"w": "_" * count + channels["w"], "s": "*"}
    slide = functools.partial(_slide, _Geometry(operands, result, channel, windows))
    return Rule(
        f"{','.join(terms[role] for role in operands)}->{terms[result]}",
        lower=functools.partial(run_on_blocks, run=slide),
    )


def _others(values: Sequence[int], entries: Sequence[int]) -> list[int]:
    return [value for entry, value in enumerate(values) if entry not in entries]


def _window(attrs: dict[str, Any], entry: int, size: int, positions: int, width: int) -> Window:
    stride, dilations = attrs["strides"][entry], attrs.get("dilations") or attrs.get("rates")
    width = (width - 1) * (dilations[entry] if dilations else 1) + 1
    if attrs["padding"] == "EXPLICIT":
        before = attrs["explicit_paddings"][2 * entry]
    else:  # SAME puts the odd item of padding at the end, and VALID comes out as none.
        before = max((positions - 1) * stride + width - size, 0) // 2
    return Window(size, positions, width, stride, before)


def _channels(op: str, size: int, filter_shape: Shape) -> dict[str, str]:
    """The factors of the channels in each role: in, out, the group, or a depthwise multiplier."""
    if op.startswith("Depthwise"):
        return {"x": "c", "w": "cm", "y": "(cm)"}
    if op.startswith("Extract"):
        return {"x": "_", "w": "", "y": "_"}
    if not op.startswith("Conv"):
        return {"x": "c", "w": "c", "y": "c"}
    if size != filter_shape[-2]:
        return {"x": "(gi)", "w": "i(go)", "y": "(go)"}
    return {"x": "i", "w": "io", "y": "o"}


def _slide(geometry: _Geometry, site: Site) -> list[Value]:
    """Runs the op on the blocks, and on their halos if it is divided in space."""
    b, op, result, windows = site.b, site.node.op, geometry.result, geometry.windows
    roles = list(enumerate(geometry.operands))
    image = next(site.blocks[index] for index, role in roles if role in "xy")
    counts = image.layout.counts
    if all(counts[dim] == 1 for dim in windows):
        windows = {}
    run = {d: (w.touching if result == "x" else w.owned)(counts[d]) for d, w in windows.items()}
    spans = {"y": run, "x": {dim: windows[dim].covered(run[dim]) for dim in windows}}

    inputs, attrs = site.inputs, _local_attrs(site, geometry, unpadded=bool(windows))
    for index, role in roles:
        if role in spans and windows:
            block, fill = _outside_image(site) if index == 0 else (site.blocks[index], None)
            inputs[index] = fetch(b, block, spans[role], fill)
        elif role == "s":
            sizes = {d: n for d, n in enumerate(site.local_shape()) if n is not None}
            if result == "x":  # The batch may be unknown, but the gradient has it.
                sizes |= {dim: along.length for dim, along in spans["x"].items()}
            inputs[index] = b.cast(_shape(site, index, image.value, sizes), inputs[index].dtype)

    averages = op.startswith("AvgPool") and site.node.attrs["padding"] == "SAME" and windows
    if averages and result == "x":
        inputs[1] = _discount_padding(site, inputs[1], windows, run)
    (output,) = site.apply(dict(enumerate(inputs)), **attrs)
    if averages and result == "y":
        output = _discount_padding(site, output, windows, run)
    if result == "x" and windows:
        output = crop(b, Block(output, site.layouts[0], site.shapes[0]), spans["x"])
    return [output]


def _outside_image(site: Site) -> tuple[Block, Any]:
    """The first operand, and the value to pad it with. A maximum must never pick the padding."""
    op, block, dtype = site.node.op, site.blocks[0], site.inputs[0].dtype
    if not op.startswith(("MaxPool", "Dilation")):
        return block, None
    if "GradGrad" in op and dtype.is_floating:  # It looks for the item that equals the largest.
        return block, math.nan
    if op.startswith("MaxPoolGrad") and site.node.attrs["padding"] != "VALID":
        # The first of equals wins, so a real -inf has to be raised above the padding.
        block = block._replace(value=site.b.Maximum(block.value, dtype.min))
    return block, identity("Max", dtype)


def _shape(site: Site, index: int, like: Value, sizes: dict[int, int]) -> Value:
    """The local form of the operand that holds the result's shape."""
    if any(dim not in sizes for dim in range(1, like.rank)):
        return site.shape_vector(site.inputs[index])
    return site.b.shape(like, sizes)


def _local_attrs(site: Site, geometry: _Geometry, *, unpadded: bool) -> dict[str, Any]:
    changes: dict[str, Any] = {"padding": "VALID", "explicit_paddings": ()} if unpadded else {}
    if site.node.op == "Conv":
        image, weights = site.inputs
        changes["groups"] = image.sizes[geometry.channel] // weights.sizes[-2]
    return {name: value for name, value in changes.items() if name in site.node.attrs}


def _discount_padding(
    site: Site, y: Value, windows: dict[int, Window], run: dict[int, Spans]
) -> Value:
    """An average leaves the image's padding out of its count, but the halo's zeros were counted."""
    b, shares = site.b, []
    for dim, window in windows.items():
        share = window.share_inside(b, run[dim], site.layouts[0].dims[dim])
        shares.append(b.reshape(share, [run[dim].length if d == dim else 1 for d in range(y.rank)]))
    return b.RealDiv(y, b.cast(functools.reduce(b.Mul, shares), y.dtype))


for _roles, _ops in _ROLES.items():
    _operands, _result = _roles.split("->")
    register_rule(_ops, functools.partial(_windowed, operands=_operands, result=_result))


@rule("MaxPoolWithArgmax MaxPoolGradWithArgmax")
def max_pool_with_argmax(node: Node) -> Rule | None:
    """The indices count through an image, so only the batch is divided."""
    if node.attrs["include_batch_in_index"]:
        return None
    sides = (",".join(["n___"] * len(values)) for values in (node.inputs, node.outputs))
    return Rule("->".join(sides), padding={2: 0})
