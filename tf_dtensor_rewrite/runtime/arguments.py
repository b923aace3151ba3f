"""Takes a call's arguments apart into tensors and a cache key, quickly.

    f({"x": sharded}, 3)      ->      tensors [sharded], key (..., (dict, "x"), its spec, (int, 3))

Two calls for which tf.function makes two traces must have two keys. Tensors, Python's containers
and its primitives are read here, for speed. For anything else the key holds TensorFlow's own type.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.grappler_like.plan.decisions import SearchedLayout
from tf_dtensor_rewrite.runtime.composites import ShardedComposite, packed
from tf_dtensor_rewrite.runtime.nests import is_composite, leaves_of
from tf_dtensor_rewrite.runtime.patterns import Sample
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec
from tf_dtensor_rewrite.tf_private import EagerTensor

PRIMITIVES = frozenset({int, bool, str, bytes, type(None)})
_TENSORS = (ShardedTensor, TensorSpec, tf.Tensor, tf.TensorSpec)


class Arguments:
    """The arguments of one call.

    Attributes:
        tensors: The sharded and plain tensors, or their specs, in order.
        key: Equal for calls that can share a program.
        has_specs: Whether any of them is only a spec.
        has_sharded_composites: Whether any of them is a part of a ShardedComposite.
        objects: Variables and other objects that the key names by identity.
    """

    __slots__ = ("has_sharded_composites", "has_specs", "key", "nest", "objects", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.nest = (args, kwargs)
        self.tensors: list[Any] = []
        self.objects: list[Any] = []
        self.has_specs = self.has_sharded_composites = False
        key: list[Any] = []
        self._read(args, key)
        if kwargs:
            self._read([kwargs], key)
        self.key = (len(args), tf_private.in_strategy_scope(), *key)

    def _read(self, items: Any, key: list[Any]) -> None:
        for item in items:
            kind = type(item)
            if kind is ShardedTensor:
                key.append(item.spec.key)
                self.tensors.append(item)
            elif kind is list or kind is tuple:
                key.append((kind, len(item)))
                self._read(item, key)
            elif kind is dict:
                key.append((kind, *item))
                self._read(item.values(), key)
            elif kind in PRIMITIVES:
                key.append((kind, item))
            elif kind is float or kind is complex:
                key.append((kind, repr(item)))  # Tells 0.0 from -0.0, and finds NaN equal to NaN.
            elif kind is EagerTensor or _is_tensor(item):
                tensor = item if isinstance(item, _TENSORS) else _converted(item)
                self.has_specs |= kind is TensorSpec or kind is tf.TensorSpec
                key.append(tensor.key if kind is TensorSpec else (tensor.dtype, tensor.shape))
                self.tensors.append(tensor)
            elif isinstance(item, tf.Variable):
                key.append((id(item), item.trainable))
                self.objects.append(item)
            elif (children := _children(item)) is not None:
                self.has_sharded_composites |= kind is ShardedComposite
                key.append((kind, len(children), self._container_type(item)))
                self._read(children, key)
            elif hasattr(item, "__wrapped__"):  # TensorFlow looks through a wrapper.
                key.append((self._identify(item), tf_private.trace_type(item)))
            else:
                key.append(self._identify(item))

    def _container_type(self, item: Any) -> Any:
        if isinstance(item, ShardedComposite):
            return item.type_spec
        if is_composite(item) or _has_own_type(item):
            return tf_private.trace_type(item)
        return tf_private.trace_type(tf.nest.map_structure(_unless_sharded_composite, item))

    def _identify(self, item: Any) -> Any:
        """The key of an opaque object: its value if it compares by that, and else its id."""
        if type(item).__hash__ not in (None, object.__hash__):
            return type(item), item
        self.objects.append(item)
        return id(item)

    def without_sizes(self) -> tuple[Hashable, Sample]:
        """A key that is equal for calls that differ only in their sizes, and those sizes."""
        rankless = _WithoutSizes(*self.nest)
        shapes = tuple([tuple(tensor.shape) for tensor in self.tensors])
        return rankless.key, Sample(shapes, tuple(rankless.types), frozenset(rankless.features))

    def rebuild(
        self, tensors: Sequence[Any], types: Sequence[Any] = ()
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments with other tensors in place of these, and if given, composites' types."""
        return _substitute(self.nest, iter(tensors), iter(types))


class _WithoutSizes(Arguments):
    """Arguments whose key has only the ranks of tensors."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.types: list[Any] = []
        self.features: list[int] = []
        super().__init__(args, kwargs)

    def _read(self, items: Any, key: list[Any]) -> None:
        for item in items:
            if _is_tensor(item):
                tensor = item if isinstance(item, _TENSORS) else _converted(item)
                key.append(sizeless_key(tensor))
                self.tensors.append(tensor)
            else:
                super()._read([item], key)

    def _container_type(self, item: Any) -> Any:
        if spec := _type_spec(item):
            self.types.append(spec)
            if isinstance(spec, tf.RaggedTensorSpec | tf.SparseTensorSpec):
                count = 1 if isinstance(spec, tf.RaggedTensorSpec) else 2
                self.features += range(len(self.tensors), len(self.tensors) + count)
            return tf_private.with_ranks_only(self.types[-1])
        is_opaque = _has_own_type(item)
        return tf_private.trace_type(item if is_opaque else tf.nest.map_structure(type, item))


def _type_spec(item: Any) -> tf.TypeSpec | None:
    """That of a composite, sharded or not."""
    if isinstance(item, ShardedComposite):
        return item.type_spec
    return tf.type_spec_from_value(item) if is_composite(item) else None


def _unless_sharded_composite(leaf: Any) -> Any:
    """TensorFlow would tell those apart by their ids. Their types are in the key anyway."""
    return None if isinstance(leaf, ShardedComposite) else leaf


def sizeless_key(tensor: Any) -> Hashable:
    """What a general program needs to know of a tensor. A searched layout is for one shape."""
    layout = getattr(tensor, "layout", None)
    if isinstance(layout, SearchedLayout):
        return tensor.spec.key
    return tensor.dtype, tensor.shape.rank, layout


def _is_tensor(item: Any) -> bool:
    """As for tf.function, whatever NumPy can read is one. A variable is read in the trace."""
    if isinstance(item, _TENSORS):
        return True
    is_array = hasattr(type(item), "__array__") and not isinstance(item, tf.Variable)
    return is_array and not (
        hasattr(item, "__tf_tensor__") or _has_own_type(item) or is_composite(item)
    )


def _converted(array: Any) -> tf.Tensor:
    return tf.convert_to_tensor(np.asarray(array))


def _has_own_type(item: Any) -> bool:
    """Whether an object tells tf.function itself when to trace again, and which tensors it has."""
    has_protocol = hasattr(type(item), "__tf_tracing_type__")
    return has_protocol and not isinstance(item, tf.Variable) and not is_composite(item)


def _children(item: Any) -> list[Any] | None:
    """What a less common container holds, or None if the item is no container."""
    if _has_own_type(item):
        return list(tf_private.trace_type(item).to_tensors(item))
    return leaves_of(item)


def _substitute(item: Any, tensors: Iterator[Any], types: Iterator[Any]) -> Any:
    kind = type(item)
    if kind is list or kind is tuple:
        return kind(_substitute(child, tensors, types) for child in item)
    if kind is dict:
        return {name: _substitute(child, tensors, types) for name, child in item.items()}
    if _is_tensor(item):
        return next(tensors)
    is_sharded = isinstance(item, ShardedComposite)
    structure = item.type_spec if is_sharded else item
    structure = next(types, structure) if is_sharded or is_composite(item) else item
    if not (children := _children(item)):
        return item
    leaves = [_substitute(child, tensors, types) for child in children]
    if _has_own_type(item):
        return tf_private.trace_type(item).from_tensors(iter(leaves))
    if is_sharded or is_composite(item):
        return packed(structure, leaves)
    return tf.nest.pack_sequence_as(item, leaves)


def tensor_paths(item: Any, path: str = "") -> Iterator[str]:
    """The keys and indices that lead to each tensor of a nest, in the order of `Arguments`."""
    if _is_tensor(item):
        yield path.lstrip("/")
    elif type(item) is dict:
        for name, child in item.items():
            yield from tensor_paths(child, f"{path}/{name}")
    else:
        children = item if type(item) in (list, tuple) else _children(item) or ()
        for index, child in enumerate(children):
            yield from tensor_paths(child, f"{path}/{index}")
