"""Repeats the control edges of the per-device program for each device that it is unrolled over.

a = Sin(x); c = Cos(y) after a      ->      c0 after a0 on CPU:0; c1 after a1 on CPU:1
"""

from collections.abc import Sequence

from tf_dtensor_rewrite.collectives.backend import PerDevice
from tf_dtensor_rewrite.graph import Graph, Node


class Controls:
    """Is shown the nodes of one graph in order, each with the nodes that it was lowered to."""

    def __init__(self, program: Graph) -> None:
        self._awaited = {control for node in program.nodes for control in node.controls}
        # For each awaited node and each device, the lowered nodes that finish its work there.
        self._finishers: dict[Node, dict[str, list[Node]]] = {}

    def carry_over(self, node: Node, lowered: Sequence[Node], results: PerDevice) -> None:
        """Gives a node's controls to the nodes that it was lowered to, which made `results`."""
        if not node.controls and node not in self._awaited:
            return
        working = dict.fromkeys(new for new in lowered if new.op != "Const")
        for new in working:
            is_first = not any(need in working and need.device == new.device for need in new.needs)
            if is_first:
                new.controls = tuple(dict.fromkeys([*new.controls, *self._waits(node, new.device)]))
        finishers = self._finishers[node] = {}
        for device, value in results.items():
            # A result may be a constant or an operand. Then the node's own controls are passed on.
            passed_on = [] if value.node in working else self._waits(node, device)
            makers = [value.node] if value.node and value.const is None else []
            finishers[device] = makers + passed_on
        if not results:
            finishers.update((new.device, [new]) for new in working)

    def _waits(self, node: Node, device: str) -> list[Node]:
        """What a node waits for on a device. If a control has no copy there, all of its copies."""
        found: list[Node] = []
        for control in node.controls:
            finishers = self._finishers[control]
            for each in [device] if device in finishers else finishers:
                found += finishers[each]
        return found
