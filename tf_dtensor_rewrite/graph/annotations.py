"""The ops by which a graph asks for a layout, and how a GraphDef spells them.

    Relayout(x, layout)      <->      Identity(x, _relayout=layout)

DTensor's own ops have no kernels. A marked Identity lets stock TensorFlow run the same function.
"""

from typing import Any

from tf_dtensor_rewrite.graph import ops
from tf_dtensor_rewrite.graph.ir import Node
from tf_dtensor_rewrite.graph.shapes import tensor_shapes
from tf_dtensor_rewrite.layouts import Layout, Mesh

LIKES = frozenset({"RelayoutLike", "CopyToMeshGrad"})
"""Ops that give their first operand the mesh and the layout of their second."""
ANNOTATIONS = LIKES | {"Relayout", "CopyToMesh"}

RELAYOUT, COPY, COPY_LIKE = "_relayout", "_copy_to_mesh", "_copy_like"
"""Attributes that mark an Identity as an annotation."""

AFTERWARDS = "_afterwards"
"""Marks a Relayout that asks nothing of the op before it, which is divided as without it."""

NATIVE = "_native"
"""Marks an annotation that came as one of DTensor's own ops, so that it is written back as one."""

_LAYOUT_OPS = ("Relayout", "CopyToMesh", "DTensor")
_LAYOUT_ATTRS = {"layout": Layout, "input_layout": Layout, "output_layout": Layout, "mesh": Mesh}


def pinned_layout(node: Node) -> Layout | None:
    """The layout that an annotation asks for, if it names one."""
    if "layout" in node.attrs:
        return node.attrs["layout"]
    return Layout.replicated(node.attrs["mesh"], node.output.rank) if "mesh" in node.attrs else None


def read_annotation(op: str, attrs: dict[str, Any]) -> str:
    """Turns a marked Identity into the op that it stands for, and parses layout strings."""
    if RELAYOUT in attrs:
        op, attrs["layout"], attrs["_same_mesh"] = "Relayout", attrs.pop(RELAYOUT), True
    elif COPY in attrs:
        op, attrs["layout"] = "Relayout", attrs.pop(COPY)
    elif attrs.pop(COPY_LIKE, False):
        op, attrs["T"] = "CopyToMeshGrad", attrs["T"][0]
    elif op in ANNOTATIONS:
        op, attrs[NATIVE] = _modernise(op, attrs), True
    if op.startswith(_LAYOUT_OPS):
        for name in (attr.name for attr in ops.op_def(op).attr if attr.name in _LAYOUT_ATTRS):
            attrs[name] = _LAYOUT_ATTRS[name].from_string(attrs[name])  # type: ignore[attr-defined]
    return op


def _modernise(op: str, attrs: dict[str, Any]) -> str:
    """Reads a CopyToMesh that names a layout, as older graphs do, as the Relayout that it is."""
    attrs.pop("reference_layout", None)
    if op != "CopyToMesh" or not (attrs.get("layout") or attrs.get("_layout")):
        return op
    layout = attrs.get("layout") or attrs["_layout"]
    attrs["layout"] = layout if isinstance(layout, str) else layout[0]
    attrs.pop("mesh", None)
    attrs.pop("source_layout", None)
    return "Relayout"


def spell_annotation(node: Node, attrs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The op to write. An annotation becomes a marked Identity, which stock TensorFlow can run."""
    if node.op not in ANNOTATIONS:
        return node.op, attrs
    if NATIVE in attrs:
        return node.op, {name: value for name, value in attrs.items() if name != NATIVE}
    private = {k: v for k, v in attrs.items() if k[0] == "_" and k != "_same_mesh"}
    dtypes = tuple(value.dtype for value in node.inputs)
    if len(dtypes) > 1:
        if "_output_shapes" in private:
            private["_output_shapes"] = tensor_shapes([node.output, node.inputs[1]])
        return "IdentityN", private | {"T": dtypes, COPY_LIKE: True}
    layout = attrs.get("layout") or Layout.replicated(attrs["mesh"], node.output.rank)
    return "Identity", private | {
        "T": dtypes[0],
        RELAYOUT if "_same_mesh" in attrs else COPY: layout,
    }
