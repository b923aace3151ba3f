"""`per_device`: runs a function on each device's blocks, with collectives that it calls itself."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.collectives import markers
from tf_dtensor_rewrite.errors import LayoutError, MeshError, UnsupportedError
from tf_dtensor_rewrite.graph import attrs
from tf_dtensor_rewrite.graph.per_device import BODY_MESH, Marker
from tf_dtensor_rewrite.layouts import Layout, Mesh
from tf_dtensor_rewrite.runtime.context import is_partitioning
from tf_dtensor_rewrite.runtime.function import Function
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor
from tf_dtensor_rewrite.runtime.unrolled import call_unrolled


def per_device(
    fn: Callable[..., Any], in_layouts: Any, out_layouts: Any, *, check_replicas: bool = True
) -> Callable[..., Any]:
    """A function of whole tensors that runs `fn` on each device's blocks of them.

    Args:
        fn: Takes and returns blocks, and may call `dr.collectives`. What it closes over is whole.
        in_layouts: How the arguments are cut into blocks: a tuple with an entry for each. One
            layout serves a whole nest, and None passes an argument on as it is.
        out_layouts: How the blocks that `fn` returns are put together, in the same form.
        check_replicas: Whether to refuse a result that may differ along an axis that its layout
            leaves out. Turn it off only where the devices' values are equal by construction.
    """
    if not callable(fn):
        raise ValueError(f"dr.per_device takes a function first, not {fn!r}.")
    mesh = _mesh_of([in_layouts, out_layouts])

    def leave(x: Any, layout: Layout | None, name: str) -> tf.Tensor:
        if layout is None:
            raise LayoutError(f"The {name} of per_device has no layout. Give one in out_layouts.")
        marker = Marker("leave", mesh, dims=layout.dims, is_checked=check_replicas)
        return markers.mark(marker, _as_tensor(x, layout, name), name)

    def marked(*args: Any) -> Any:
        blocks: list[tf.Tensor] = []

        def enter(x: Any, layout: Layout | None, name: str) -> Any:
            if layout is None:
                return x
            marker = Marker("enter", mesh, dims=layout.dims)
            blocks.append(markers.mark(marker, _as_tensor(x, layout, name), name))
            return blocks[-1]

        with tf.name_scope("per_device"):
            results = _call(fn, _map_prefix(enter, in_layouts, args, "argument"), blocks, mesh)
            return _map_prefix(leave, out_layouts, results, "result")

    partitioned = Function(marked, mesh)

    def call(*args: Any) -> Any:
        if markers.current_mesh():
            raise UnsupportedError(
                "per_device was called inside per_device, where tensors are blocks already. Call "
                "the inner function itself."
            )
        if tf.executing_eagerly():
            return partitioned(*_map_prefix(_as_argument, in_layouts, args, "argument"))
        return marked(*args) if is_partitioning() else call_unrolled(lambda: marked(*args))

    return call


def _call(fn: Callable[..., Any], args: Any, blocks: list[tf.Tensor], mesh: Mesh) -> Any:
    """Calls `fn` as a function of its own, since tracing one tells what else it uses."""
    converted = tf_private.with_autograph(fn)

    def body() -> Any:
        markers.set_current_mesh(mesh)
        return converted(*args)

    concrete = tf.function(body, autograph=False).get_concrete_function()
    own = set(map(id, blocks))
    operands = [x if id(x) in own else markers.captured(x, mesh) for x in concrete.captured_inputs]
    with markers.current_mesh_as(mesh):  # A tape may have the gradient traced during the call.
        return tf_private.call_with_captures(concrete, operands, {BODY_MESH: attrs.encode(mesh)})


def _mesh_of(layouts: Any) -> Mesh:
    given = [layout for layout in tf.nest.flatten(layouts) if layout is not None]
    meshes = list(dict.fromkeys(Layout.convert(layout).mesh for layout in given))
    if len(meshes) != 1:
        raise MeshError(f"The layouts of per_device must name one mesh, but they name {meshes}.")
    return meshes[0]


def _map_prefix(
    convert: Callable[[Any, Layout | None, str], Any], layouts: Any, values: Any, name: str
) -> Any:
    """Converts each tensor of a nest. The layouts have its structure, but may stop short."""
    if values is None:
        return None
    if not tf.nest.is_nested(values) and not tf.nest.is_nested(layouts):
        return convert(values, None if layouts is None else Layout.convert(layouts), name)
    if tf.nest.is_nested(layouts):
        parts, own = _children(values), _children(layouts)
    else:
        parts = dict(enumerate(tf.nest.flatten(values)))
        own = dict.fromkeys(parts, layouts)
    if own.keys() != parts.keys():
        raise LayoutError(
            f"The layouts of per_device do not match its {name}: they have the entries "
            f"{list(own)}, and it has {list(parts) or 'none'}."
        )
    made = [_map_prefix(convert, own[k], parts[k], f"{name}_{i}") for i, k in enumerate(parts)]
    return tf.nest.pack_sequence_as(values, tf.nest.flatten(made))


def _children(nest: Any) -> dict[Any, Any]:
    """The items of a nest by their keys, in the order of `tf.nest.flatten`."""
    if isinstance(nest, Mapping):
        return {key: nest[key] for key in sorted(nest)}
    return dict(enumerate(nest)) if tf.nest.is_nested(nest) else {}


def _as_argument(x: Any, layout: Layout | None, name: str) -> Any:
    """A number or a Keras weight that has a layout is a tensor, and no cause for a new trace."""
    is_ready = layout is None or isinstance(x, ShardedTensor | tf.Variable)
    return x if is_ready else tf.convert_to_tensor(x)


def _as_tensor(x: Any, layout: Layout, name: str) -> tf.Tensor:
    tensor = tf.convert_to_tensor(x)
    shape = None if tensor.shape.rank is None else tuple(tensor.shape)
    layout.check_rank(shape, f"the {name} of per_device")
    return tensor
