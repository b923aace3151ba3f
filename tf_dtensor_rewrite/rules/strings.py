"""Ops on strings, and hash tables. Those that parse their operand get padding that parses."""

from tf_dtensor_rewrite.collectives.block import Block, mask_padding
from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.graph.inference import ITEM_FOR_ITEM
from tf_dtensor_rewrite.rules.notation import letters
from tf_dtensor_rewrite.rules.reduction import reduced_dims
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule
from tf_dtensor_rewrite.rules.site import Site
from tf_dtensor_rewrite.targets.traits import traits_of

register_rule(
    """AsString EncodeBase64 RegexFullMatch RegexReplace StaticRegexFullMatch StaticRegexReplace
    StringLength StringLower StringStrip StringToHashBucket StringToHashBucketFast
    StringToHashBucketStrong StringUpper UnicodeScript""",
    "...->...",
)
register_rule("DecodeBase64 UnicodeTranscode", Rule("...->...", padding={0: b""}))
register_rule("StringToNumber", Rule("...->...", padding={0: b"0"}))
register_rule("DecodePaddedRaw", "...->..._")


@rule("LookupTableFindV2", any_rank=True)
def find(node: Node) -> Rule | None:
    """Each process looks its devices' keys up in its own copy of the table."""
    if ITEM_FOR_ITEM not in node.attrs or traits_of(node.mesh).needs_static_shapes:
        return None
    return Rule("*,...,*->...", lower=_find_own_keys)


def _find_own_keys(site: Site) -> Value:
    """A dense table raises for its empty key, which padding may hold. So padding is left out."""
    b, (keys, layout, shape) = site.b, site.blocks[1]
    if not layout.uneven_dims(shape):
        return site.apply()[0]
    is_real = mask_padding(b, Block(b.Fill(b.shape(keys), True), layout, shape), False)
    places = b.Where(is_real)
    (found,) = site.apply({1: b.GatherNd(keys, places)})
    return b.TensorScatterUpdate(b.Fill(b.shape(keys), site.inputs[2]), places, found)


@rule("StringJoin")
def join(node: Node) -> str:
    return ",".join(["..."] * len(node.inputs)) + "->..."


@rule("ReduceJoin")
def reduce_join(node: Node) -> str | None:
    if (dims := reduced_dims(node)) is None:
        return None
    rank = node.inputs[0].rank
    kept = letters(rank, dims, "_" if node.attrs["keep_dims"] else "")
    return f"{letters(rank, dims, '_')}->{kept}"


@rule("Fingerprint")
def fingerprint(node: Node) -> str:
    return f"b{'_' * (node.inputs[0].rank - 1)}->b_"


def _substrings(site: Site) -> list[Value]:
    """A position past the end of a string raises, so the padding is cut at position 0."""
    b, layout, shape = site.b, site.layouts[0], site.node.output.sizes
    local = b.shape(site.inputs[0])
    for value in site.inputs[1:]:
        local = b.BroadcastArgs(local, b.shape(value))
    text, start, length = (b.BroadcastTo(value, local) for value in site.inputs)
    return site.apply({0: text, 1: mask_padding(b, Block(start, layout, shape), 0), 2: length})


register_rule("Substr", Rule("...,...,...->...", lower=_substrings))
