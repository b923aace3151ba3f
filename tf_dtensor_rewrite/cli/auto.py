"""--layout=auto: asks the layout search for the layouts that the flags leave open."""

from collections.abc import Sequence

from tf_dtensor_rewrite.cli.model import Source
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.layouts import Mesh

AUTO = "auto"


def choose_layouts(graph: Graph, sources: Sequence[Source], mesh: Mesh, config: Config) -> None:
    """Sets `source.value.layout` for the inputs and variables that have none.

    Args:
        graph: Simplified, with the layouts chosen so far on its parameters. It is not changed.
        sources: One for each parameter.
    """
    raise UnsupportedError(
        "--layout=auto needs the layout search, which this version lacks. Give the layouts as "
        "--layout=REGEX=SPECS."
    )
