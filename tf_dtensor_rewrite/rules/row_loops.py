"""The op that stands for a loop over independent rows, such as that of `tf.map_fn`.

`find_row_loops` makes the op, so that the rows can be divided like those of any other.
`open_row_loops` turns it back into a loop on each device.
"""

import dataclasses

from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Graph, Node, Value
from tf_dtensor_rewrite.graph.ops import MAP_ROWS
from tf_dtensor_rewrite.rules.rule import Rule, rule
from tf_dtensor_rewrite.rules.site import Site

ROW_FUNCTION = "_row_function"
"""The attribute that holds the op's RowFunction."""


@dataclasses.dataclass(frozen=True, eq=False)
class RowFunction:
    """What the op computes for one row. The op's first operand says for how many rows it does.

    Attributes:
        body: Takes the op's other operands, and returns its results.
        mapped: How many parameters, from the first, get one row of their operand. The rest get all.
        stacked: How many results, from the first, are stacked over the rows. The rest are summed.
    """

    body: Graph
    mapped: int
    stacked: int

    def to_string(self) -> str:
        raise UnsupportedError(
            "A graph cannot be written between the passes find_row_loops and open_row_loops. "
            "Run both, or neither."
        )


@rule(MAP_ROWS, any_rank=True)
def map_rows(node: Node) -> Rule:
    function: RowFunction = node.attrs[ROW_FUNCTION]
    operands = [_by_row(value) for value in node.inputs[1 : 1 + function.mapped]]
    results = [_by_row(value) for value in node.outputs[: function.stacked]] or ["*"]
    return Rule(f"*,{','.join(operands)}->{','.join(results)}", lower=_on_own_rows)


def _by_row(value: Value) -> str:
    return "n" + "_" * (value.rank - 1)


def _on_own_rows(site: Site) -> list[Value]:
    """The loop stops before the padding, where it could raise an error or never end."""
    b, node = site.b, site.node
    rows_left = b.Maximum(b.Sub(site.factors.sizes["n"], site.offset("n")), 0)
    count = b.Minimum(rows_left, site.inputs[1].sizes[0])
    outputs = [Value(v.dtype, site.local_shape(i)) for i, v in enumerate(node.outputs)]
    return b.add(MAP_ROWS, [count, *site.inputs[1:]], node.attrs, outputs).outputs
