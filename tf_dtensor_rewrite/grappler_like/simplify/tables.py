"""What the rewrites of `find_lookups` share: which values are tables, and their checked ids."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.lookup_ops import CHECK_IDS, READ_IN_PLACE
from tf_dtensor_rewrite.layouts import Mesh
from tf_dtensor_rewrite.rules.routes import id_dtype
from tf_dtensor_rewrite.targets.traits import traits_of

SCATTERS = ("ResourceScatterAdd", "ResourceScatterSub")

POOLED_DTYPES = (tf.float32, tf.float64)
"""Shorter floats are left alone, since their kernels add them up in 32 bits."""


def maker(value: Value, *ops: str) -> Node | None:
    """The node that makes a value, if it is one of these ops."""
    return value.node if value.node and value.node.op in ops else None


def gathers_rows(node: Node) -> bool:
    if node.op not in ("ResourceGather", "GatherV2") or node.attrs["batch_dims"]:
        return False
    is_first_axis = node.op == "ResourceGather" or node.inputs[2].tolist() == 0
    return is_first_axis and node.inputs[1].shape is not None


class Tables:
    """The sharded variables of one graph.

    Args:
        meshes: The mesh of each, by its handle.
    """

    def __init__(self, meshes: Mapping[Value, Mesh]) -> None:
        self._meshes = meshes
        self._checked: dict[Hashable, Value] = {}

    def handle(self, table: Value) -> Value | None:
        """The handle, if a value is a sharded variable that has rows, or is read from one."""
        read = maker(table, "ReadVariableOp")
        handle = read.inputs[0] if read else table
        has_rows = handle.is_static and handle.rank > 0 and handle.size > 0
        return handle if handle in self._meshes and has_rows else None

    def mesh(self, table: Value) -> Mesh:
        return self._meshes[self.handle(table) or table]

    def looked_up(self, node: Node) -> Value | None:
        """The handle of the table, if a node gathers whole rows of one."""
        return self.handle(node.inputs[0]) if gathers_rows(node) else None

    def read_in_place(self, graph: Graph, pooled: Iterable[Value]) -> None:
        """Makes the lookups of some tables gathers from a read that copies nothing.

        Those are the pooled ones, since no kernel pools from a handle, and those
        that are read whole for a lookup anyway, as by Keras. A gather from the handle beside such
        a read would copy the table.
        """
        read_whole = [n.inputs[0] for n in graph.nodes if n.op == "GatherV2" and gathers_rows(n)]
        handles = set(map(self.handle, [*pooled, *read_whole])) - {None}

        def visit(b: Builder, node: Node) -> None:
            if node.op == "ReadVariableOp" and node.inputs[0] in handles:
                node.attrs = node.attrs | {READ_IN_PLACE: True}
            elif node.op == "ResourceGather" and self.looked_up(node) in handles:
                table = b.ReadVariableOp(
                    node.inputs[0], dtype=node.output.dtype, **{READ_IN_PLACE: True}
                )
                ids = node.inputs[1]
                node.op, node.inputs = "GatherV2", [table, ids, b.const(0)]
                types = {"Tparams": table.dtype, "Tindices": ids.dtype, "Taxis": tf.int32}
                node.attrs = types | {"batch_dims": 0}

        rewrite_nodes(graph, visit, regions=False)

    def checked(self, b: Builder, table: Value, ids: Value) -> Value:
        """The ids for a table. All that use the same ids for as many rows share one check."""
        rows, mesh = table.sizes[0], self.mesh(table)
        kind = rows, mesh, b.origin.jit_compile  # XLA raises nothing.
        if (ids, kind) not in self._checked:
            result = dataclasses.replace(
                ids, dtype=id_dtype(mesh, rows), const=None, partial=None, layout=None
            )
            b.add(
                CHECK_IDS,
                [ids],
                {"Tindices": ids.dtype, "Tout": result.dtype, "rows": rows},
                [result],
            )
            self._checked[ids, kind] = self._checked[result, kind] = result
        return self._checked[ids, kind]

    def ids_to_read(self, b: Builder, table: Value, ids: Value) -> Value:
        """As `checked`, but a bad id names the nearest row on a device whose gather takes that."""
        if traits_of(self.mesh(table)).clamps_bad_index:
            ids = b.cast(ids, ids.dtype if ids.dtype.size > 2 else tf.int32)
            ids = b.Maximum(b.Minimum(ids, table.sizes[0] - 1), 0)
        return self.checked(b, table, ids)

    def pool(
        self, b: Builder, op: str, operands: Sequence[Value | None], result: Value, **attrs: bool
    ) -> Value:
        """Appends a pooling op on a read table and its checked ids. Weights may be None."""
        inputs = [value or b.const(1, result.dtype) for value in operands]
        skips = not traits_of(self.mesh(inputs[0])).raises_on_bad_index
        types = {"T": result.dtype, "Tindices": inputs[1].dtype}
        return b.add(op, inputs, {"skips": skips, **attrs, **types}, [result]).output
