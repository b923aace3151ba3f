"""Takes out of a written model what TensorFlow added for each block, and a loader would pay for.

Loading imports and runs the functions that save and restore the pieces. They have a result or a
parameter for each block, and tracing gave each of those an Identity or some attributes.
"""

from typing import Any

from tf_dtensor_rewrite import tf_private


def trim_checkpoint_functions(meta_graph: Any, pieces: Any) -> None:
    """Edits the functions of the saved object `pieces` in place."""
    functions = {each.signature.name: each for each in meta_graph.graph_def.library.function}

    def function(index: int) -> tf_private.FunctionDef:
        saved = meta_graph.object_graph_def.nodes[index]
        return functions[saved.bare_concrete_function.concrete_function_name]

    for saveable in pieces.saveable_objects.values():
        _return_directly(function(saveable.save_function))
        # The parameters' shapes are all unknown, and the saved signature has their names.
        function(saveable.restore_function).arg_attr.clear()


def _return_directly(function: tf_private.FunctionDef) -> None:
    """Returns the operand of each Identity that only makes a result."""
    operands = {f"{n.name}:output:0": n.input[0] for n in function.node_def if n.op == "Identity"}
    returned = set(function.ret.values()) & set(operands)
    for name, tensor in list(function.ret.items()):
        function.ret[name] = operands.get(tensor, tensor)
    kept = [node for node in function.node_def if f"{node.name}:output:0" not in returned]
    del function.node_def[:]
    function.node_def.extend(kept)
