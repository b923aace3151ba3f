"""Takes a call's arguments apart into tensors and a key, quickly."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.graph.tf_private import EagerTensor
from tf_dtensor_rewrite.runtime.nests import is_composite, leaves_of
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec

_PRIMITIVES = frozenset({int, bool, str, bytes, type(None)})
_TENSORS = (ShardedTensor, TensorSpec, tf.Tensor, tf.TensorSpec, np.ndarray, np.generic)


class Arguments:
    """The arguments of one call.

    Attributes:
        tensors: The sharded and plain tensors, or their specs, in order.
        key: Equal for calls that can share a program.
        has_specs: Whether any of them is only a spec.
        objects: Variables and other objects that the key names by identity.
    """

    __slots__ = ("has_specs", "key", "nest", "objects", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.nest = (args, kwargs)
        self.tensors: list[Any] = []
        self.objects: list[Any] = []
        self.has_specs = False
        parts: list[Any] = []
        self._read(args, parts)
        if kwargs:
            self._read([kwargs], parts)
        self.key = (len(args), *parts)

    def _read(self, items: Any, parts: list[Any]) -> None:
        for item in items:
            kind = type(item)
            if kind is ShardedTensor:
                parts.append(item.spec.key)
                self.tensors.append(item)
            elif kind is list or kind is tuple:
                parts.append((kind, len(item)))
                self._read(item, parts)
            elif kind is dict:
                parts.append((kind, *item))
                self._read(item.values(), parts)
            elif kind in _PRIMITIVES:
                parts.append((kind, item))
            elif kind is EagerTensor or isinstance(item, _TENSORS):
                item = (
                    tf.convert_to_tensor(item)
                    if isinstance(item, np.ndarray | np.generic)
                    else item
                )
                self.has_specs |= kind is TensorSpec or kind is tf.TensorSpec
                parts.append(item.key if kind is TensorSpec else (item.dtype, item.shape))
                self.tensors.append(item)
            elif (children := leaves_of(item)) is not None:
                parts.append((kind, len(children), _names(item)))
                self._read(children, parts)
            else:
                parts.append(self._identify(item))

    def _identify(self, item: Any) -> Any:
        if isinstance(item, float | complex):
            return repr(item), float  # Tells 0.0 from -0.0, and finds NaN equal to itself.
        by_value = type(item).__hash__ not in (None, object.__hash__)
        if by_value and not isinstance(item, tf.Variable):
            return type(item), item
        self.objects.append(item)
        return id(item)

    def rebuild(self, tensors: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments with other tensors in place of these."""
        return _substitute(self.nest, iter(tensors))


def _names(item: Any) -> Hashable:
    if is_composite(item):
        return item._type_spec
    return repr(tf.nest.map_structure(lambda _: None, item))


def _substitute(item: Any, tensors: Iterator[Any]) -> Any:
    kind = type(item)
    if kind is list or kind is tuple:
        return kind(_substitute(child, tensors) for child in item)
    if kind is dict:
        return {name: _substitute(child, tensors) for name, child in item.items()}
    if isinstance(item, _TENSORS):
        return next(tensors)
    if (children := leaves_of(item)) is None:
        return item
    leaves = [_substitute(child, tensors) for child in children]
    return tf.nest.pack_sequence_as(item, leaves, expand_composites=is_composite(item))


def tensor_paths(item: Any, path: str = "") -> Iterator[str]:
    """The keys and indices that lead to each tensor of a nest, in the order of `Arguments`."""
    if isinstance(item, _TENSORS):
        yield path.lstrip("/")
    elif type(item) is dict:
        for name, child in item.items():
            yield from tensor_paths(child, f"{path}/{name}")
    else:
        for index, child in enumerate(
            item if type(item) in (list, tuple) else leaves_of(item) or ()
        ):
            yield from tensor_paths(child, f"{path}/{index}")
