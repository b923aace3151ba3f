"""Colours, resizing and boxes. Coordinates in the padding are zeroed: kernels index by them."""

import functools

from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.rules.indexing import BY_EXAMPLE
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule
from tf_dtensor_rewrite.rules.site import Site, run_on_blocks

register_rule("AdjustHue AdjustSaturation HSVToRGB RGBToHSV", Rule("..._->..._", padding={0: 0}))
register_rule("AdjustContrastv2", "...__c->...__c")
register_rule("EncodePng", "...___->...")

register_rule("ResizeArea ResizeBicubic ResizeBilinear ScaleAndTranslate", "n__c->n__c")
register_rule("ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad", "n__c,n__c->n__c")

register_rule("DrawBoundingBoxes DrawBoundingBoxesV2", Rule("n___,n__->n___", padding={1: 0}))
register_rule("CombinedNonMaxSuppression", Rule("n___,n__->n__,n_,n_,n", padding={0: 0, 1: 0}))


# For each op on crops: its mapping, with n for the image and k for the box, and its boxes.
_CROPS = {
    "CropAndResize": ("{n}__c,{k}_,{k}->{k}__c", 1),
    "CropAndResizeGradBoxes": ("{k}__c,{n}__c,{k}_,{k}->{k}_", 2),
    "CropAndResizeGradImage": ("{k}__c,{k}_,{k}->{n}__c", 1),
}


@rule(" ".join(_CROPS))
def crop_and_resize(node: Node) -> Rule:
    """Any box may need any image, unless each image is known to have a run of the boxes."""
    mapping, boxes = _CROPS[node.op]
    makes_images = node.op.endswith("Image")
    if BY_EXAMPLE not in node.attrs:
        mapping = mapping.format(n="_", k="k")
        if makes_images:
            return Rule(mapping, shape_operand=3)
        return Rule(mapping, padding={boxes: 0, boxes + 1: 0})

    images = node.output if makes_images else node.inputs[boxes - 1]
    boxes_each = node.inputs[boxes].sizes[0] // images.sizes[0]

    def crop_own_images(site: Site) -> list[Value]:
        b, count = site.b, site.inputs[boxes].sizes[0]
        changes = {boxes + 1: b.FloorDiv(b.iota(count), boxes_each)}
        if makes_images:
            changes[3] = site.shape_vector(site.inputs[3])
        return site.apply(changes)

    lower = functools.partial(run_on_blocks, run=crop_own_images)
    mapping = mapping.format(n="n", k="(nj)")
    return Rule(mapping, whole="j", padding={boxes: 0}, lower=lower)


@rule("ResizeNearestNeighbor ResizeNearestNeighborGrad")
def resize_nearest(node: Node) -> Rule | str:
    """Growing by a whole number only repeats pixels, which each block can do by itself."""
    is_gradient = node.op.endswith("Grad")
    given, made = node.inputs[0].sizes[1:3], node.output.sizes[1:3]
    small, large = (made, given) if is_gradient else (given, made)
    repeats = all(m and n and n % m == 0 for m, n in zip(small, large))
    if not repeats or not node.attrs["half_pixel_centers"]:
        return "n__c->n__c"

    def resize(site: Site) -> list[Value]:
        return site.apply({1: site.b.const(site.local_shape()[1:3])})

    mapping = "n(hs)(wt)c->nhwc" if is_gradient else "nhwc->n(hs)(wt)c"
    return Rule(mapping, whole="st", lower=functools.partial(run_on_blocks, run=resize))


@rule("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def transform(node: Node) -> Rule:
    """There is one transform for each image, or one for all."""
    shared = node.inputs[1].sizes[0] == 1
    return Rule(f"n__c,{'_' if shared else 'n'}_->n__c", padding={1: 0})


@rule("ExtractGlimpseV2")
def glimpse(node: Node) -> Rule | None:
    """The noise that may surround an image is drawn for the whole batch, so only zeros divide."""
    return Rule("n__c,*,n_->n__c", padding={2: 0}) if node.attrs["noise"] == "zero" else None
