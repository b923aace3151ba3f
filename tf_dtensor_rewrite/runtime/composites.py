"""Ragged and sparse tensors and ExtensionTypes on a mesh.

Each tensor inside one that has an entry for each row or for each value is split along its first
dimension. Values are dealt out evenly and in order, so a long row burdens no device more than
another. What only says where rows begin is small, and is replicated. On two devices:

    [[a b c], [], [d]]      values  [a b] [c d]      row_splits  [0 3 3 4] on both
"""

from collections.abc import Callable, Sequence, Set
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.errors import LayoutError
from tf_dtensor_rewrite.graph import Value
from tf_dtensor_rewrite.layouts import Layout


class ShardedComposite:
    """A ragged or sparse tensor, or an ExtensionType, whose rows are sharded. `shard` makes one.

    A partitioned function takes it as the ordinary value. Outside one, `whole()` gives that, and so
    do its attributes, such as `to_list`.

    Attributes:
        type_spec: That of the ordinary value.
        components: Its flat tensors, each a ShardedTensor.
    """

    def __init__(self, type_spec: tf.TypeSpec, components: Sequence[Any]) -> None:
        self.type_spec, self.components = type_spec, list(components)

    @property
    def layout(self) -> Layout:
        """How its rows lie."""
        layouts = [component.layout for component in self.components]
        first = next((layout for layout in layouts if layout.axes), layouts[0])
        rows = Layout.replicated(first.mesh, layout_rank(self.type_spec) or 1)
        return rows.with_dim(0, first.dims[0]) if first.axes else rows

    def whole(self) -> Any:
        """The ordinary value, on one device."""
        return packed(self.type_spec, [component.whole() for component in self.components])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.type_spec if name in ("shape", "dtype") else self.whole(), name)

    def __repr__(self) -> str:
        return f"ShardedComposite({self.type_spec}, {self.layout})"


def has_rows(value: Any) -> bool:
    """Whether a value, or a TypeSpec, is of one of the three kinds."""
    kind = value.value_type if isinstance(value, tf.TypeSpec) else type(value)
    kinds = (tf.RaggedTensor, tf.SparseTensor, tf.experimental.ExtensionType)
    return isinstance(kind, type) and issubclass(kind, kinds)


def is_sparse(value: Any) -> bool:
    """Whether a value is a sparse tensor, sharded or not."""
    if isinstance(value, ShardedComposite):
        return isinstance(value.type_spec, tf.SparseTensorSpec)
    return isinstance(value, tf.SparseTensor)


def flat(value: Any) -> list[Any]:
    """The tensors in a composite, or the specs in its TypeSpec."""
    return list(tf.nest.flatten(value, expand_composites=True))


def packed(like: Any, components: Sequence[Any]) -> Any:
    """The inverse of `flat`, given a value or a TypeSpec."""
    return tf.nest.pack_sequence_as(like, list(components), expand_composites=True)


def placed(value: Any, layout: Layout, place: Callable[[Any, Layout], Any]) -> Any:
    """A composite with `place` applied to each tensor in it: sharded, or in a trace, marked."""
    is_sharded = isinstance(value, ShardedComposite)
    spec = value.type_spec if is_sharded else tf.type_spec_from_value(value)
    components = value.components if is_sharded else flat(value)
    moved = list(map(place, components, component_layouts(spec, layout)))
    return ShardedComposite(spec, moved) if tf.executing_eagerly() else packed(spec, moved)


def component_layouts(spec: tf.TypeSpec, layout: Layout, what: str = "the value") -> list[Layout]:
    """The layout of each flat tensor of a composite whose rows lie as the layout says."""
    if isinstance(spec, tf.RaggedTensorSpec | tf.SparseTensorSpec) and spec.shape.rank is not None:
        layout.check_rank(tuple(spec.shape), what)
    if not layout.rank or any(layout.dims[1:]):
        raise LayoutError(
            f"Only the rows of a {spec.value_type.__name__} can be sharded, but {what} has the "
            f"layout {list(layout.specs)}. Give axes in the first place, and None in the others."
        )
    layouts = []
    for part, is_split in zip(flat(spec), _are_split(spec), strict=True):
        whole = Layout.replicated(layout.mesh, part.shape.rank or 0)
        layouts.append(whole.with_dim(0, layout.dims[0]) if is_split else whole)
    return layouts


def _are_split(spec: tf.TypeSpec) -> list[bool]:
    if isinstance(spec, tf.TensorSpec):
        return [bool(spec.shape.rank)]
    if isinstance(spec, tf.SparseTensorSpec):
        return [True, True, False]
    parts = tf_private.component_specs(spec)
    if isinstance(spec, tf.RaggedTensorSpec):
        return [*_are_split(parts[0]), *[False] * len(parts[1:])]
    return [is_split for part in parts for is_split in _are_split(part)]


def note_dense_shapes(params: Sequence[Value], types: Sequence[Any], features: Set[int]) -> None:
    """Tells the parameter for each sparse argument's dense shape what its type says of that.

    Args:
        types, features: As in a `Sample`.
    """
    places = iter(sorted(features))
    for spec in types:
        if isinstance(spec, tf.RaggedTensorSpec):
            next(places)
        elif isinstance(spec, tf.SparseTensorSpec):
            _, values = next(places), next(places)
            params[values + 1].partial = tuple(spec.shape) if spec.shape.rank else None


def layout_rank(value: Any) -> int | None:
    """The rank of a value or of its TypeSpec. An ExtensionType without a shape has just rows."""
    return value.shape.rank if isinstance(getattr(value, "shape", 0), tf.TensorShape) else 1


def side_by_side(spec: tf.TypeSpec, values: Sequence[Any]) -> Any:
    """The rows of several values, as one of this type."""
    if isinstance(spec, tf.SparseTensorSpec):
        return tf.sparse.concat(0, list(values), expand_nonconcat_dims=True)
    if isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec):
        return tf.concat(list(values), 0) if spec.shape.rank != 0 else values[0]
    fields = zip(*(tf_private.components(spec, value) for value in values))
    joined = map(side_by_side, tf_private.component_specs(spec), fields)
    return packed(spec, flat(list(joined)))
