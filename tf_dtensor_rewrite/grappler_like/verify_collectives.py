"""Refuses an all-gather or an all-scatter whose layouts and shapes do not go together.

    AllGather(v, input_layout=[x], output_layout=[y])   ->   LayoutError: y is not a prefix of x

An all-gather only takes axes off the end of a dimension's, and an all-scatter only adds them there.
"""

from tf_dtensor_rewrite.collectives.abstract import ALL_GATHER, ALL_SCATTER
from tf_dtensor_rewrite.errors import LayoutError, MeshError
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.grappler_like.verify_layouts import global_shape
from tf_dtensor_rewrite.layouts import Layout, Shape, block_size

_NAMES = {ALL_GATHER: "all-gather", ALL_SCATTER: "all-scatter"}


def verify_collectives(graph: Graph) -> Graph:
    for node in graph.walk():
        if node.op in _NAMES:
            before, after = node.attrs["input_layout"], node.attrs["output_layout"]
            _check_layouts(node, before, after)
            _check_shapes(node, before, after)
    return graph


def _check_layouts(node: Node, before: Layout, after: Layout) -> None:
    if before.mesh != after.mesh:
        raise MeshError(
            f"{node.origin} goes from {before.mesh} to {after.mesh}. An {_NAMES[node.op]} stays "
            "on one mesh: use copy_to_mesh."
        )
    if before.rank != after.rank:
        raise LayoutError(
            f"{node.origin} has an input layout of rank {before.rank} and an output layout of "
            f"rank {after.rank}. An {_NAMES[node.op]} needs layouts of equal rank."
        )
    for dim, (held, made) in enumerate(zip(before.dims, after.dims)):
        fewer, more = (made, held) if node.op == ALL_GATHER else (held, made)
        if more[: len(fewer)] != fewer:
            first, second = ("output", "input") if node.op == ALL_GATHER else ("input", "output")
            raise LayoutError(
                f"{node.origin} takes dimension {dim} from the axes {list(held)} to {list(made)}. "
                f"In an {_NAMES[node.op]} the {first}'s axes must be a prefix of the {second}'s. "
                "Use a relayout for any other change."
            )


def _check_shapes(node: Node, before: Layout, after: Layout) -> None:
    ends = [("input", node.inputs[0], before), ("output", node.output, after)]
    whole = global_shape(node.output) or global_shape(node.inputs[0]) or _whole(*ends[0][1:])
    for end, value, layout in ends:
        for shape in (value.shape, whole):
            if shape is not None and len(shape) != layout.rank:
                layout.check_rank(shape, f"the {end} of {node.origin}")
        for dim, (local, size, count) in enumerate(zip(value.sizes, whole or (), layout.counts)):
            if None not in (local, size) and local != block_size(size, count):
                raise LayoutError(
                    f"The {end} of {node.origin} has the local shape {list(value.sizes)}, but the "
                    f"global shape {list(whole or ())} in the layout {list(layout.specs)} gives "
                    f"dimension {dim} a local size of {block_size(size, count)}."
                )


def _whole(block: Value, layout: Layout) -> Shape | None:
    """The shape of all blocks side by side, which stands in for a global shape left unrecorded."""
    if block.shape is None:
        return None
    return tuple(size and size * count for size, count in zip(block.shape, layout.counts))
