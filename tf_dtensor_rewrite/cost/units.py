"""Writes quantities, types and layouts the same way in the plan, on its page and in errors."""

from tf_dtensor_rewrite.layouts import Layout, Shape


def in_bytes(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def in_flops(count: float) -> str:
    return _scaled(count, 1000, ("FLOPs", "kFLOPs", "MFLOPs", "GFLOPs", "TFLOPs", "PFLOPs"))


def _scaled(count: float, base: int, units: tuple[str, ...]) -> str:
    power = sum(count >= base**exponent for exponent in range(1, len(units)))
    return f"{count / base**power:,.{1 if power else 0}f} {units[power]}"


def shape_text(shape: Shape | None) -> str:
    sizes = ["*"] if shape is None else ["?" if size is None else str(size) for size in shape]
    return f"[{', '.join(sizes)}]"


def layout_text(layout: Layout | None) -> str:
    """As `[data, -]`, with the mesh's name after an `@` if it has one."""
    if layout is None:
        return "whole"
    specs = ", ".join("+".join(axes) or "-" for axes in layout.dims)
    return f"[{specs}]" + (f"@{layout.mesh.name}" if layout.mesh.name else "")
