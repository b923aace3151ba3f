"""Makes a converted SavedModel free its weights when the last of its functions is dropped.

TensorFlow's loader gives each store a name in the runtime, and a named resource stays until it is
destroyed. But it also calls the `_destroy_resource` of a loaded resource when Python collects that.
So one more resource, the finalizer, gets `pieces.release` as that function.

The finalizer hangs on each function of the model, and not on the model. That way a signature that
outlives the model keeps its weights. And `tf.saved_model.save`, which makes and drops a copy of
every resource that it finds, does not find this one.
"""

from typing import Any

from tf_dtensor_rewrite import tf_private


def add_finalizer(meta_graph: Any, pieces: Any) -> None:
    """Edits the saved objects, since a function that is being saved cannot be given a child."""
    nodes = meta_graph.object_graph_def.nodes
    members = children(nodes[0])
    release = children(pieces)["release"]
    signatures = children(nodes[members["signatures"]]).values()
    methods = [index for index in members.values() if nodes[index].HasField("function")]

    # It is a concrete function, so it runs without being traced. Tracing is not safe during
    # garbage collection.
    name, finalizer = nodes[release].bare_concrete_function.concrete_function_name, len(nodes)
    nodes.add().resource.SetInParent()
    nodes[finalizer].children.add(local_name=tf_private.DESTROY_RESOURCE, node_id=release)
    for index in (*signatures, *methods):
        nodes[index].children.add(local_name="finalizer", node_id=finalizer)
    # If the model is part of a reference cycle, Python may finalize the function first. The loader
    # keeps a gradient function for good, so this small one is listed as the gradient of no op.
    library = meta_graph.graph_def.library
    library.registered_gradients.add(gradient_func=name, registered_op_type="ReleasePieces")


def children(node: Any) -> dict[str, int]:
    """The number of each child of a saved object, by its name."""
    return {child.local_name: child.node_id for child in node.children}
