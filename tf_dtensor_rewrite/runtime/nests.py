"""Opens the containers that hold a call's tensors, and puts results back into them, quickly."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.runtime.composites import ShardedComposite, has_rows
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor


def is_composite(item: Any) -> bool:
    return isinstance(item, tf_private.CompositeTensor) and not isinstance(item, tf.Variable)


def leaves_of(item: Any) -> list[Any] | None:
    """The leaves of a less common container, such as a named tuple or an IndexedSlices."""
    if isinstance(item, ShardedComposite):
        return item.components
    if is_composite(item):
        return tf.nest.flatten(item, expand_composites=True)
    return tf.nest.flatten(item) if tf.nest.is_nested(item) else None


def packer(structure: Any, by_row: bool = False) -> Callable[[Sequence[Any]], Any]:
    """A function that puts values in place of a nest's tensors, given in tf.nest's order.

    Args:
        by_row: Whether a ragged or sparse result, or an ExtensionType, stays on its mesh.
    """
    leaves = [x for x in tf.nest.flatten(structure, expand_composites=True) if x is not None]
    return _packer(structure, iter(range(len(leaves))), by_row)


def _packer(item: Any, places: Iterator[int], by_row: bool) -> Callable[[Sequence[Any]], Any]:
    """Walks the nest once, so that a call need not. `places` counts off the tensors in it."""
    kind = type(item)
    if item is None:
        return lambda values: None
    if kind is list or kind is tuple:
        if item and all(isinstance(child, tf.Tensor) for child in item):
            own = [next(places) for _ in item]
            return lambda values: kind(values[own[0] : own[-1] + 1])
        parts = [_packer(child, places, by_row) for child in item]
        return lambda values: kind([part(values) for part in parts])
    if kind is dict:
        named = {name: _packer(item[name], places, by_row) for name in sorted(item)}
        order = list(item)
        return lambda values: {name: named[name](values) for name in order}
    if isinstance(item, tf.Tensor):
        return operator.itemgetter(next(places))
    parts = [_packer(child, places, by_row) for child in leaves_of(item) or ()]
    spec = tf.type_spec_from_value(item) if by_row and has_rows(item) else None
    needs_plain_leaves = is_composite(item) and not isinstance(item, tf.IndexedSlices)

    def pack(values: Sequence[Any]) -> Any:
        leaves = [part(values) for part in parts]
        is_on_mesh = spec and all(isinstance(leaf, ShardedTensor) for leaf in leaves)
        if is_on_mesh and any(leaf.layout.axes for leaf in leaves):
            return ShardedComposite(spec, leaves)
        if needs_plain_leaves:  # A ragged or a sparse tensor can be made only of ordinary ones.
            leaves = list(map(tf.convert_to_tensor, leaves))
        return tf.nest.pack_sequence_as(item, leaves, expand_composites=is_composite(item))

    return pack
