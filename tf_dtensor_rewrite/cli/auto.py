"""--layout=auto: asks the layout search for the layouts that the flags leave open."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from tf_dtensor_rewrite.cli.model import Entry, Source, sources_of
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.layouts import Layout, Mesh
from tf_dtensor_rewrite.search import Hardware, search
from tf_dtensor_rewrite.search.plan import flag_file

AUTO = "auto"
FLAGS = ("flops", "flops_per_byte", "bandwidth", "latency")

_LARGE_CONSTANT = 4096
"""The items from which a constant is taken for a frozen weight, and may be sharded."""

_AMOUNT = re.compile(r"(\d+\.?\d*(?:e[-+]?\d+)?)\s*(?:([kKMGTP])(i?))?B?")


@dataclasses.dataclass(frozen=True)
class Search:
    """What the flags say of the search.

    Attributes:
        is_saved: Whether the layouts go into a flag file, which must then give the same program.
    """

    hardware: Hardware
    is_saved: bool

    @staticmethod
    def of(options: Any) -> "Search | None":
        """None without --layout=auto."""
        given = {name: text for name in FLAGS if (text := options[name].value) is not None}
        if AUTO not in options.layout:
            if given:
                raise ValueError(f"--{next(iter(given))} is for the search. Add --layout=auto.")
            return None
        figures = {name: _figures(name, text) for name, text in given.items()}
        return Search(Hardware(**figures), is_saved=bool(options.save_layouts))

    def choose_layouts(
        self,
        graph: Graph,
        sources: Sequence[Source],
        mesh: Mesh,
        config: Config,
        frozen: set[Source],
    ) -> None:
        """Sets `source.value.layout` for the inputs and variables that have none.

        Args:
            graph: Simplified, with the layouts chosen so far on its parameters. It is not changed.
            sources: One for each parameter.
            frozen: Constants whose layouts are open too. They leave the set once they are chosen.
        """
        is_open = [s in frozen or (s.kind != "capture" and not s.layout) for s in sources]
        users = graph.users()
        free = {i: i for i, param in enumerate(graph.params) if is_open[i] and users[param]}
        plan = search(graph, free, mesh, hardware=self.hardware, config=config)
        layouts = (plan.portable if self.is_saved else plan).layouts
        for index in free:
            source = sources[index]
            source.value.layout = layouts[index] or source.layout
            frozen.discard(source)


def open_constants(entries: Sequence[Entry], mesh: Mesh) -> set[Source]:
    """Makes parameters of the large constants without a layout, by replicating them for now."""
    found = {
        source
        for source in sources_of(entries)
        if source.kind == "constant" and not source.layout and source.value.size >= _LARGE_CONSTANT
    }
    for source in found:
        source.value.layout = Layout.replicated(mesh, source.value.rank)
    return found


def saved_layouts(entries: Sequence[Entry], mesh: Mesh) -> str:
    """A flag file that gives the same layouts without a search."""
    return flag_file(mesh, ((source.name, source.layout) for source in sources_of(entries)))


def _figures(flag: str, text: str) -> Any:
    """Reads `16GiB`, `5e9`, or one such for each axis: `data=1G,model=100G`."""
    if "=" in text and flag in ("bandwidth", "latency"):
        pairs = (part.partition("=") for part in text.split(","))
        return {axis.strip(): amount(flag, each) for axis, _, each in pairs}
    return amount(flag, text)


def amount(flag: str, text: str) -> float:
    """Reads `16GiB` or `5e9`."""
    if not (match := _AMOUNT.fullmatch(text.strip())):
        raise ValueError(f"Bad --{flag}: {text[:200]!r} is not an amount, such as 5e9 or 16GiB.")
    power = "KMGTP".index(match[2].upper()) + 1 if match[2] else 0
    return float(match[1]) * (1024 if match[3] else 1000) ** power
