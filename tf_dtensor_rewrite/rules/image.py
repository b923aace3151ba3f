"""Colours, resizing and boxes. Coordinates in the padding are zeroed: kernels index by them."""

from tf_dtensor_rewrite.graph import Node
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule

register_rule("AdjustHue AdjustSaturation HSVToRGB RGBToHSV", Rule("..._->..._", padding={0: 0}))
register_rule("AdjustContrastv2", "...__c->...__c")
register_rule("EncodePng", "...___->...")

register_rule(
    """ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad
    ScaleAndTranslate""",
    "n__c->n__c",
)
register_rule("ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad", "n__c,n__c->n__c")

register_rule("CropAndResize", Rule("___c,k_,k->k__c", padding={1: 0, 2: 0}))
register_rule("CropAndResizeGradBoxes", Rule("k__c,___c,k_,k->k_", padding={2: 0, 3: 0}))
register_rule("CropAndResizeGradImage", Rule("k__c,k_,k->___c", shape_operand=3))
register_rule("DrawBoundingBoxes DrawBoundingBoxesV2", Rule("n___,n__->n___", padding={1: 0}))
register_rule("CombinedNonMaxSuppression", Rule("n___,n__->n__,n_,n_,n", padding={0: 0, 1: 0}))


@rule("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def transform(node: Node) -> Rule:
    """There is one transform for each image, or one for all."""
    shared = node.inputs[1].sizes[0] == 1
    return Rule(f"n__c,{'_' if shared else 'n'}_->n__c", padding={1: 0})


@rule("ExtractGlimpseV2")
def glimpse(node: Node) -> Rule | None:
    """Noise for what lies outside an image follows the whole batch."""
    return Rule("n__c,*,n_->n__c", padding={2: 0}) if node.attrs["noise"] == "zero" else None
