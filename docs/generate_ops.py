"""Rewrites the table at the end of ops.md from the rules: `python -m docs.generate_ops`.

A rule that depends on its node is shown as it comes out for the op's sample.
"""

import collections
import contextlib
import pathlib

import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import XY
from tests.rules import samples
from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.graph.containers import ACCESSES
from tf_dtensor_rewrite.graph.lookup_ops import SIGNATURES
from tf_dtensor_rewrite.graph.ops import RANDOM_BLOCK
from tf_dtensor_rewrite.grappler_like.simplify.tables import SCATTERS
from tf_dtensor_rewrite.rules import RULES, Rule, rule_for

PAGE = pathlib.Path(__file__).with_name("ops.md")
HEADING = "## The table\n"


class _SeenEnoughError(Exception):
    """Ends a sample's rewrite once its rules are known."""


def page() -> str:
    """The page as it should be."""
    rows = collections.defaultdict(list)
    for op, rule in sorted(_rules().items()):
        example = "" if isinstance(RULES[op], Rule) else " †"
        rows[f"`{rule.mapping}`{example} | {_notes(rule)}"].append(op)
    lines = [
        f"{len(RULES | ACCESSES)} op types are listed. A mapping marked † depends on ranks, "
        "attributes or constant operands,\nand is shown for one example.\n",
        "| Ops | Mapping | Notes |\n|---|---|---|",
        *(f"| {', '.join(ops)} | {cells} |" for cells, ops in rows.items()),
        f"| {', '.join(sorted(ACCESSES))} | | a list or an optional is sharded like its elements |",
        "| CudnnRNNV3, CudnnRNNBackpropV3 | | the batch divides |",
        "| MapRows | | stands for a loop over [independent rows](#independent-rows) |",
        "| RandomBlock | | stands for a device's part of some stateless random numbers |",
        f"| {', '.join(SIGNATURES)} | | stand for the use of a [table](embeddings.md) |",
    ]
    prose = PAGE.read_text(encoding="utf-8").partition(HEADING)[0]
    return "\n".join([prose + HEADING, *lines, ""])


def _rules() -> dict[str, Rule]:
    rules = {op: rule for op, rule in RULES.items() if isinstance(rule, Rule)}
    del rules[RANDOM_BLOCK]
    mesh = dr.Mesh(XY)

    def collect(name: str, graph: Graph) -> None:
        if name == "forward_variables":  # The next passes replace the updates of tables.
            scatters = (n for n in graph.walk() if n.op in SCATTERS and n.op in sample.ops)
            rules.update((n.op, found[0]) for n in scatters if (found := rule_for(n)))
        if name == "propagate_layouts":
            for node in graph.walk():
                if node.op in sample.ops and node.op not in rules and (found := rule_for(node)):
                    rules[node.op] = found[0]
            raise _SeenEnoughError

    for sample in samples.load().values():
        if set(sample.ops) & set(RULES) - set(rules):
            traced = tf.function(sample.fn, autograph=False)
            function = dr.function(traced, mesh=mesh, config=dr.Config(after_pass=collect))
            with contextlib.suppress(_SeenEnoughError):
                function.lower(*(each.sharded(mesh) for each in sample.inputs))
    return rules


def _notes(rule: Rule) -> str:
    notes = {
        f"`{rule.whole}` stays whole": rule.whole,
        f"parts combine by {rule.reduction}": rule.reduction not in ("Add", None),
        f"decomposed if `{rule.awkward}` is sharded": rule.awkward,
        "a pending sum passes": rule.linear,
    }
    return "; ".join(note for note, applies in notes.items() if applies)


if __name__ == "__main__":
    dr.configure_cpu_devices(4)
    PAGE.write_text(page(), encoding="utf-8")
