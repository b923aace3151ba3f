"""Colours, resizing and boxes. Coordinates in the padding are zeroed: kernels index by them."""

import functools

from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule
from tf_dtensor_rewrite.rules.site import Site, run_on_blocks

register_rule("AdjustHue AdjustSaturation HSVToRGB RGBToHSV", Rule("..._->..._", padding={0: 0}))
register_rule("AdjustContrastv2", "...__c->...__c")
register_rule("EncodePng", "...___->...")

register_rule("ResizeArea ResizeBicubic ResizeBilinear ScaleAndTranslate", "n__c->n__c")
register_rule("ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad", "n__c,n__c->n__c")

register_rule("CropAndResize", Rule("___c,k_,k->k__c", padding={1: 0, 2: 0}))
register_rule("CropAndResizeGradBoxes", Rule("k__c,___c,k_,k->k_", padding={2: 0, 3: 0}))
register_rule("CropAndResizeGradImage", Rule("k__c,k_,k->___c", shape_operand=3))
register_rule("DrawBoundingBoxes DrawBoundingBoxesV2", Rule("n___,n__->n___", padding={1: 0}))
register_rule("CombinedNonMaxSuppression", Rule("n___,n__->n__,n_,n_,n", padding={0: 0, 1: 0}))


@rule("ResizeNearestNeighbor ResizeNearestNeighborGrad")
def resize_nearest(node: Node) -> Rule | str:
    """Growing by a whole number only repeats pixels, which each block can do by itself."""
    step = -1 if node.op.endswith("Grad") else 1
    small, large = (node.inputs[0].sizes[1:3], node.output.sizes[1:3])[::step]
    repeats = all(m and n and n % m == 0 for m, n in zip(small, large))
    if not repeats or not node.attrs["half_pixel_centers"]:
        return "n__c->n__c"

    def resize(site: Site) -> list[Value]:
        return site.apply({1: site.b.const(site.local_shape()[1:3])})

    mapping = "->".join(["nhwc", "n(hs)(wt)c"][::step])
    return Rule(mapping, whole="st", lower=functools.partial(run_on_blocks, run=resize))


@rule("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def transform(node: Node) -> Rule:
    """There is one transform for each image, or one for all."""
    shared = node.inputs[1].sizes[0] == 1
    return Rule(f"n__c,{'_' if shared else 'n'}_->n__c", padding={1: 0})


@rule("ExtractGlimpseV2")
def glimpse(node: Node) -> Rule | None:
    """Noise for what lies outside an image follows the whole batch."""
    return Rule("n__c,*,n_->n__c", padding={2: 0}) if node.attrs["noise"] == "zero" else None
