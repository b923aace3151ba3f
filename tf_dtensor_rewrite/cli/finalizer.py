"""Makes a converted SavedModel free its weights when the last of its functions is dropped.

TensorFlow's loader gives each piece a name in the runtime, and a named resource stays until it is
destroyed. But it also calls the `_destroy_resource` of a loaded resource when Python collects that.
So one more resource, the finalizer, gets `pieces.release` as that function.

The finalizer hangs on each function of the model, and not on the model. That way a signature that
outlives the model keeps its weights. And `tf.saved_model.save`, which makes and drops a copy of
every resource that it finds, does not find this one.
"""

from pathlib import Path
from typing import Any

from tf_dtensor_rewrite.cli.saved_model_writer import PIECES
from tf_dtensor_rewrite.graph import tf_private


def add_finalizer(model: Path) -> None:
    """Edits the saved objects, since a function that is being saved cannot be given a child."""
    file = model / "saved_model.pb"
    saved = tf_private.SavedModel.FromString(file.read_bytes())
    nodes = saved.meta_graphs[0].object_graph_def.nodes
    members = _children(nodes[0])
    release = nodes[_children(nodes[members[PIECES]])["release"]]
    signatures = _children(nodes[members["signatures"]]).values()
    methods = [index for index in members.values() if nodes[index].HasField("function")]

    # A concrete function runs without being traced, which is not safe during garbage collection.
    destroy, finalizer = len(nodes), len(nodes) + 1
    (name,) = release.function.concrete_functions
    nodes.add().bare_concrete_function.concrete_function_name = name
    nodes.add().resource.SetInParent()
    nodes[finalizer].children.add(local_name=tf_private.DESTROY_RESOURCE, node_id=destroy)
    for index in (*signatures, *methods):
        nodes[index].children.add(local_name="finalizer", node_id=finalizer)
    # If the model is part of a reference cycle, Python may finalize the function first. The loader
    # keeps a gradient function for good, so this small one is listed as the gradient of no op.
    library = saved.meta_graphs[0].graph_def.library
    library.registered_gradients.add(gradient_func=name, registered_op_type="ReleasePieces")
    file.write_bytes(saved.SerializeToString(deterministic=True))


def _children(node: Any) -> dict[str, int]:
    return {child.local_name: child.node_id for child in node.children}
