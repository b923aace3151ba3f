"""The plan as one web page that needs nothing else.

The figures go in as JSON, and `page.js` draws them. It writes every name as text, never as markup,
and only as many rows as are asked for.
"""

from __future__ import annotations

import html
import json
from collections.abc import Mapping
from importlib import resources
from typing import TYPE_CHECKING, Any

import numpy as np

from tf_dtensor_rewrite.cost.units import in_bytes, in_flops, layout_text, shape_text
from tf_dtensor_rewrite.layouts import Layout, Mesh
from tf_dtensor_rewrite.report import stages

if TYPE_CHECKING:
    from tf_dtensor_rewrite.report.program import Program

_MEMORY_POINTS = 600
_NAMED_DEVICES = 4096


def render(programs: Mapping[str, Program]) -> str:
    """A page with a section for each program, under its title."""
    plans = [_plan(title, program) for title, program in programs.items()]
    # With these three escaped, nothing in a name can end the script element.
    data = json.dumps(plans, separators=(",", ":"))
    data = data.replace("<", r"\u003c").replace(">", r"\u003e").replace("&", r"\u0026")
    texts = "\n\n".join(map(str, programs.values()))
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><title>Sharding plan</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>{_asset("page.css")}</style></head>
<body><main></main><noscript><pre>{html.escape(texts)}</pre></noscript>
<template id="chart"><svg preserveAspectRatio="none"><path/></svg></template>
<template id="table"><table><thead><tr></tr></thead><tbody></tbody></table></template>
<script id="plans" type="application/json">{data}</script>
<script>{_asset("page.js")}</script></body></html>
"""


def framed(page: str) -> str:
    """A page for a notebook, in a frame that keeps the styles and scripts of the two apart."""
    style = "width:100%;height:720px;border:0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _plan(title: str, program: Program) -> dict[str, Any]:
    return {
        "title": title,
        "totals": [
            ["received per device", in_bytes(program.bytes_per_device)],
            ["computed per device", in_flops(program.flops_per_device)],
            ["peak memory per device", in_bytes(program.peak_bytes_per_device)],
            ["collectives", f"{len(program.collectives):,}"],
            ["fallbacks", f"{len(program.fallbacks):,}"],
        ],
        "caveats": program.caveats,
        "meshes": list(map(_mesh, program.meshes)),
        "grids": _grids(program),
        "tensors": [
            [p.name, p.role, p.dtype.name, shape_text(p.shape), layout_text(p.layout), p.bytes]
            for p in program.placements
        ],
        "collectives": [
            [
                *(c.source, c.origin.name, c.kind, "+".join(c.axes)),
                *(c.dtype.name + shape_text(c.shape), c.runs, c.bytes * c.runs, c.why),
            ]
            for c in program.collectives
        ],
        "fallbacks": [[f.source, f.origin.name, f.op, f.bytes] for f in program.fallbacks],
        "recomputed": [[r.source, r.origin.name, r.origin.op, r.flops] for r in program.recomputed],
        "kinds": list(program.memory_by_kind),
        "microbatches": stages.drawing(program.microbatches),
        "memory": _memory(program),
    }


def _mesh(mesh: Mesh) -> dict[str, Any]:
    names = [device.rpartition("device:")[2] for device in mesh.devices[:_NAMED_DEVICES]]
    return {"text": str(mesh), "axes": list(mesh.axes.items()), "devices": names}


def _grids(program: Program) -> list[dict[str, Any]]:
    """One drawing for each layout in use, with the tensors that have it."""
    names: dict[Layout, list[str]] = {}
    for placement in program.placements:
        if layout := placement.layout:  # Replicated tensors look alike, whatever their rank.
            key = layout if layout.axes else Layout.replicated(layout.mesh, 0)
            names.setdefault(key, []).append(placement.name)
    return [
        {
            "text": layout_text(layout) if layout.axes else "replicated",
            "mesh": program.meshes.index(layout.mesh),
            "dims": layout.dims,
            "names": names[layout],
        }
        for layout in sorted(names, key=lambda layout: (not layout.axes, -len(names[layout])))
    ]


def _memory(program: Program) -> list[list[Any]]:
    """The step, the bytes, the op and the bytes by kind, at the peak of each of many spans."""
    held, nodes = program.memory.bytes, program.memory.nodes
    spans = np.array_split(np.arange(len(held)), min(len(held), _MEMORY_POINTS))
    peaks = [int(span[held[span].argmax()]) for span in spans]
    return [
        [
            *(step, held[step], str(nodes[step - 1].origin) if step else "start"),
            [each[step] for each in program.memory_by_kind.values()],
        ]
        for step in peaks
    ]
