"""Adds up a cost over a per-device program, for each device. A device may be in several meshes."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tf_dtensor_rewrite.graph import Graph, Node
from tf_dtensor_rewrite.graph.ir import BRANCHES
from tf_dtensor_rewrite.graph.trips import regions_that_run, repeats
from tf_dtensor_rewrite.layouts import Mesh

Cost = Callable[[Node], Any]
"""What one run of a node costs: one number for all devices of its mesh, or an array of them."""


class Devices:
    """Numbers the devices of some meshes. An abstract mesh shares none with another.

    Attributes:
        places: The number of each device of each mesh.
    """

    def __init__(self, meshes: Sequence[Mesh]) -> None:
        numbers: dict[Hashable, int] = {}
        self.places: dict[Mesh, np.ndarray] = {}
        for index, mesh in enumerate(meshes):
            names = mesh.devices or [(index, place) for place in range(mesh.size)]
            self.places[mesh] = np.array([numbers.setdefault(n, len(numbers)) for n in names])
        self.count = len(numbers)

    def memberships(self) -> np.ndarray:
        """A row for each way in which a device belongs to the meshes, and a column a mesh."""
        belongs = np.zeros((self.count, len(self.places)), np.int64)
        for column, places in enumerate(self.places.values()):
            belongs[places, column] = 1
        return np.unique(belongs, axis=0)

    def total(self, graph: Graph, cost: Cost) -> np.ndarray:
        """Each device's cost: a loop's for all its trips, and that of the costliest branch."""
        total = np.zeros(self.count)
        by_mesh: dict[Mesh, Any] = {}
        for node in graph.nodes:
            if node.regions:
                parts = [self.total(region, cost) for region in regions_that_run(node)]
                total += np.max(parts, 0) if node.op in BRANCHES else repeats(node) * sum(parts)
            elif node.mesh:
                by_mesh[node.mesh] = by_mesh.get(node.mesh, 0) + cost(node)
        for mesh, amount in by_mesh.items():
            total[self.places[mesh]] += amount
        return total
