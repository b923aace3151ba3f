"""Ops that trade an image's height and width for channels, or for more images."""

from tf_dtensor_rewrite.collectives.block import Block
from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.rules.movement import join, part
from tf_dtensor_rewrite.rules.notation import letters
from tf_dtensor_rewrite.rules.rule import Rule, rule
from tf_dtensor_rewrite.rules.site import Site


@rule("DepthToSpace SpaceToDepth")
def depth(node: Node) -> Rule | None:
    if (form := {"NHWC": "b{}_", "NCHW": "b_{}"}.get(node.attrs["data_format"])) is None:
        return None
    terms = [form.format("hw"), form.format("(hs)(wt)")]
    return Rule("->".join(terms if node.op == "DepthToSpace" else terms[::-1]), whole="st")


@rule("SpaceToBatch SpaceToBatchND BatchToSpace BatchToSpaceND")
def batch(node: Node) -> Rule | None:
    """With patches of 2 x 2, the longer batch is four short ones, one after another.

    Each device makes its rows of all four, so a sharded batch needs the exchange of a concatenation
    or of a split.
    """
    spatial = node.inputs[1].sizes[0]  # Of the patch's shape, or of the margins.
    if spatial is None:
        return None
    short, long = sorted([node.inputs[0].sizes[0] or 0, node.output.sizes[0] or 0])

    def lower(site: Site) -> list[Value] | Value:
        b, places = site.b, long // max(short, 1)
        if "a" not in site.axes:
            return site.apply()
        if node.op.startswith("Batch"):
            return site.apply({0: b.concat(part(site, site.blocks[0], 0, [short] * places), 0)})
        shape = (short, *node.output.sizes[1:])
        batches = b.Split(0, site.apply()[0], num_split=places)
        return join(site, [Block(each, site.layouts[0], shape) for each in batches], 0)

    term = letters(node.output.rank, range(1, spatial + 1), "_")
    return Rule(f"{term}->{term}", whole="" if short else "a", lower=lower)
