"""Plans an op inside `per_device`, which each device runs on values of its own.

There is nothing to choose. To the planner such a value is replicated: it has all its dimensions on
every device, and is never resharded. Only the edges of the call have other layouts.
"""

from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Node
from tf_dtensor_rewrite.graph.per_device import Marker
from tf_dtensor_rewrite.grappler_like.plan.scope import Scope
from tf_dtensor_rewrite.grappler_like.plan.sharding_plan import PerDevice, Version
from tf_dtensor_rewrite.layouts import Layout


def plan_per_device(scope: Scope, node: Node) -> list[Version]:
    assert node.mesh is not None
    needed = [Layout.replicated(node.mesh, value.rank) for value in node.inputs]
    made = [Layout.replicated(node.mesh, value.rank) for value in node.outputs]
    marker = Marker.of(node)
    if marker and not all(value.is_static for value in node.inputs):
        raise UnsupportedError(
            f"{node.origin} takes a tensor of shape {node.inputs[0].shape}, but the edges and the "
            "collectives of per_device need every size. Set it with tf.ensure_shape, or use a mask "
            "in place of a selection."
        )
    if marker and marker.kind == "enter":
        needed = [marker.layout(node.output.rank)]
    elif marker and marker.kind == "leave":  # The sum of a gradient waits until a user needs it.
        variation = node.inputs[0].variation
        summed = set(marker.axes).intersection(variation.axes if variation else ())
        made = [marker.layout(node.output.rank).with_pending(summed)]
    why = "per_device needs it whole on each device"
    operands = [scope.read(value, layout, why) for value, layout in zip(node.inputs, needed)]
    results = list(map(Version, node.outputs, made))
    scope.steps.append(PerDevice(operands, results, node))
    return results
