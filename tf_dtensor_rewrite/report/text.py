"""The plan as text that fits a screen or two, however large the program."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from tf_dtensor_rewrite.cost.units import in_bytes, in_flops, layout_text, shape_text
from tf_dtensor_rewrite.report import stages
from tf_dtensor_rewrite.report.records import Collective, Fallback, Placement

if TYPE_CHECKING:
    from tf_dtensor_rewrite.report.program import Program

_T = TypeVar("_T")
_Rows = list[tuple[str, ...]]
_CELL_WIDTH = 60


def describe(program: Program) -> str:
    def placed(role: str) -> list[Placement]:
        return [placement for placement in program.placements if placement.role == role]

    totals = (
        f"Per device: receives {in_bytes(program.bytes_per_device)}, computes "
        f"{in_flops(program.flops_per_device)}, peak memory "
        f"{in_bytes(program.peak_bytes_per_device)}"
    )
    lines = [*map(str, program.meshes[:8]), totals, *_memory_lines(program), *program.caveats]
    lines += stages.describe(program.microbatches)
    for role, limit in (("input", 10), ("variable", 20), ("result", 4)):
        if placements := placed(role):
            rows = _placement_rows(placements, limit)
            lines += _section(f"{role.title()}s", len(placements), rows, limit)
    rows = _collective_rows(program.collectives)
    lines += _section("Collectives", len(program.collectives), rows, 16)
    lines += _section("Fallbacks", len(program.fallbacks), _fallback_rows(program.fallbacks), 6)
    return "\n".join(lines)


def _memory_lines(program: Program) -> list[str]:
    step = program.memory.bytes.argmax()
    held = [
        f"{in_bytes(each[step])} {kind}"
        for kind, each in program.memory_by_kind.items()
        if each[step]
    ]
    lines = [f"At the peak: {', '.join(held)}"] if held else []
    if repeated := program.recomputed:
        total = sum(each.flops for each in repeated)
        lines.append(f"Recomputed: {len(repeated):,} ops, {in_flops(total)}")
    return lines


def _placement_rows(placements: Sequence[Placement], limit: int) -> _Rows:
    """If there are too many, those whose names differ only in numbers share a row."""
    groups = [[placement] for placement in placements]
    if len(groups) > limit:
        groups = _grouped(placements, lambda p: (_numberless(p.name), p.dtype, p.shape, p.layout))
        groups.sort(key=lambda group: -len(group) * group[0].bytes)
    return [
        (
            _numberless(first.name) + f" ({len(others) + 1})" if others else first.name,
            first.dtype.name + shape_text(first.shape),
            layout_text(first.layout),
            in_bytes(first.bytes * (len(others) + 1)),
        )
        for first, *others in groups
    ]


def _collective_rows(collectives: Sequence[Collective]) -> _Rows:
    def total(group: Sequence[Collective]) -> float:
        return sum(each.bytes * each.runs for each in group)

    rows: _Rows = []
    for line in sorted(
        _grouped(collectives, lambda c: _any_layer(c.source)), key=total, reverse=True
    ):
        kinds = sorted(_grouped(line, lambda c: (c.kind, c.axes)), key=total, reverse=True)
        for kind in kinds:
            costliest, count = max(kind, key=lambda c: c.bytes), sum(c.runs for c in kind)
            over = f" over {'+'.join(costliest.axes)}" if costliest.axes else ""
            source = _short(_common_source(line)) if kind is kinds[0] else ""
            what = f"{count} x {costliest.kind}{over}"
            rows.append((source, in_bytes(total(kind)), what, costliest.why))
    return rows


def _fallback_rows(fallbacks: Sequence[Fallback]) -> _Rows:
    groups = _grouped(fallbacks, lambda fallback: (fallback.op, fallback.source))
    sized = sorted(((sum(f.bytes for f in g), g) for g in groups), key=lambda pair: -pair[0])
    return [
        (_short(group[0].source), f"{len(group)} x {group[0].op}", f"gathers {in_bytes(size)}")
        for size, group in sized
    ]


def _section(title: str, count: int, rows: _Rows, limit: int) -> list[str]:
    shown = [[_clipped(cell) for cell in row] for row in rows[:limit]]
    widths = [max(map(len, column)) for column in zip(*shown)]
    lines = ["", f"{title}: {count or 'none'}"]
    lines += [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in shown]
    if len(rows) > limit:
        lines.append(f"  ... and {len(rows) - limit:,} more rows; to_html() has them all")
    return lines


def _grouped(items: Iterable[_T], key: Callable[[_T], Hashable]) -> list[list[_T]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _numberless(name: str) -> str:
    return re.sub(r"\d+", "*", name)


def _any_layer(source: str) -> str:
    """A Keras layer's path without the numbers that tell repeated layers apart."""
    return source if os.path.isabs(source) else re.sub(r"_\d+(?=/|$| )", "_*", source)


def _common_source(collectives: Sequence[Collective]) -> str:
    first, *others = dict.fromkeys(collective.source for collective in collectives)
    return _any_layer(first) if others else first


def _short(source: str) -> str:
    """A source line with no more of its path than the last folder."""
    return os.sep.join(source.split(os.sep)[-2:]) if os.path.isabs(source) else source


def _clipped(cell: str) -> str:
    """One line of bounded width, whatever a user's name holds. Its end says the most."""
    cell = "".join(letter if letter.isprintable() else "?" for letter in cell)
    return cell if len(cell) <= _CELL_WIDTH else "..." + cell[3 - _CELL_WIDTH :]
