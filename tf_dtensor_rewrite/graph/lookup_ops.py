"""The ops that stand for the use of an embedding table, from `find_lookups` to `open_lookups`.

Each takes the place of several stock ops, so that no row is made for each id where one for each
bag will do. They mean the same on whole tensors and on blocks. Weights and a divisor that are
scalars stand for none.
"""

from tf_dtensor_rewrite.graph.ir import Node

CHECK_IDS = "_CheckIds"
"""The ids in the dtype `Tout`. One outside a table of `rows` raises, or becomes -1 under XLA
and on a device whose kernels raise nothing."""

POOL_ROWS = "PoolRows"
"""`Sum(table[ids] * weights)` over the last dimension of the ids. It skips an id outside the table,
and without `skips` it may count on there being none."""

POOL_SEGMENTS = "PoolSegments"
"""The same for bags of any length: the ids are a vector, and `segments` names each one's bag."""

UPDATE_ROWS = "ResourceUpdateRows"
"""`table[ids] += rows * weights * scale / divisor[ids]`, or `-=`. It skips an id outside the table.
The rows and the weights broadcast against the ids, and a division by zero gives zero. With
`squares` it adds the square of `rows * weights` instead."""

PAIRED = "_paired"
"""Marks two updates of which one squares the other's rows. Those rows travel only once."""

UPDATE_SEGMENTS = "ResourceUpdateSegments"
"""An update by bags of any length: `table[ids] += bags[segments] * weights`, or `-=`."""

_TYPES = 'attr { name: "T" type: "type" } attr { name: "Tindices" type: "type" }'
_IDS = 'input_arg { name: "ids" type_attr: "Tindices" }'

SIGNATURES = {
    CHECK_IDS: f"""{_IDS} output_arg {{ name: "checked" type_attr: "Tout" }}
        attr {{ name: "Tindices" type: "type" }} attr {{ name: "Tout" type: "type" }}
        attr {{ name: "rows" type: "int" }}""",
    POOL_ROWS: f"""input_arg {{ name: "table" type_attr: "T" }} {_IDS}
        input_arg {{ name: "weights" type_attr: "T" }}
        output_arg {{ name: "bags" type_attr: "T" }}
        attr {{ name: "skips" type: "bool" }} {_TYPES}""",
    POOL_SEGMENTS: f"""input_arg {{ name: "table" type_attr: "T" }} {_IDS}
        input_arg {{ name: "weights" type_attr: "T" }}
        input_arg {{ name: "segments" type: DT_INT32 }} input_arg {{ name: "count" type: DT_INT32 }}
        output_arg {{ name: "bags" type_attr: "T" }} attr {{ name: "is_sorted" type: "bool" }}
        attr {{ name: "skips" type: "bool" }} {_TYPES}""",
    UPDATE_ROWS: f"""input_arg {{ name: "table" type: DT_RESOURCE }} {_IDS}
        input_arg {{ name: "rows" type_attr: "T" }} input_arg {{ name: "weights" type_attr: "T" }}
        input_arg {{ name: "divisor" type_attr: "T" }} input_arg {{ name: "scale" type_attr: "T" }}
        attr {{ name: "squares" type: "bool" }}
        attr {{ name: "subtracts" type: "bool" }} {_TYPES} is_stateful: true""",
    UPDATE_SEGMENTS: f"""input_arg {{ name: "table" type: DT_RESOURCE }} {_IDS}
        input_arg {{ name: "bags" type_attr: "T" }} input_arg {{ name: "weights" type_attr: "T" }}
        input_arg {{ name: "segments" type: DT_INT32 }}
        attr {{ name: "subtracts" type: "bool" }} {_TYPES} is_stateful: true""",
}

READ_IN_PLACE = "_read_in_place"
"""Marks the read of a table, which must not copy it."""


def takes_checked_ids(node: Node) -> bool:
    """Whether a node is a lookup or an update that `find_lookups` has found."""
    return any(value.node and value.node.op == CHECK_IDS for value in node.inputs)
