"""ShardedTensor, the value that partitioned functions take and return, and its type."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.errors import LayoutError
from tf_dtensor_rewrite.grappler_like.plan.decisions import SearchedLayout
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.runtime import blocks


class TensorSpec:
    """The shape, dtype and layout of a sharded tensor. Stands for an argument in `lower`."""

    __slots__ = ("_text", "dtype", "key", "layout", "shape")

    def __init__(self, shape: Any, dtype: Any, layout: Layout) -> None:
        self.shape, self.dtype = tf.TensorShape(shape), tf.as_dtype(dtype)
        self.layout = Layout.convert(layout)
        if self.shape.rank is None:
            raise LayoutError("A TensorSpec needs a shape of known rank, such as [8, None].")
        self.layout.check_rank(tuple(self.shape))
        if any(axes and size is None for axes, size in zip(self.layout.dims, self.shape)):
            raise LayoutError(f"A sharded dimension needs a size, but the shape is {self.shape}.")
        # A string is the quickest thing to hash and compare, and a call does so for each argument.
        self.key = self._text = sys.intern(
            f"{self.dtype.name}{self.shape}{self.layout.to_string()}"
        )
        if isinstance(self.layout, SearchedLayout):  # It calls for another program.
            self.key = sys.intern(f"{self._text} {id(self.layout.decisions)}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return f"TensorSpec({self.shape}, {self.dtype.name}, {self.layout})"


class ShardedTensor(tf_private.CompositeTensor):
    """A tensor that lies in blocks on a mesh. Make one with `shard`.

    Outside a partitioned function, TensorFlow and NumPy take it as the whole tensor.

    Attributes:
        blocks: The block of each local device, padded. Replicas may share one tensor.
    """

    __array_priority__ = 100

    def __init__(self, spec: TensorSpec, blocks: Sequence[tf.Tensor]) -> None:
        self.spec, self.blocks = spec, blocks

    @property
    def shape(self) -> tf.TensorShape:
        return self.spec.shape

    @property
    def dtype(self) -> tf.DType:
        return self.spec.dtype

    @property
    def layout(self) -> Layout:
        return self.spec.layout

    @property
    def shards(self) -> list[tf.Tensor]:
        """This process's blocks in mesh order, each on its device and without padding."""
        mesh, shards = self.layout.mesh, []
        for index, block in zip(mesh.local, self.blocks):
            with tf.device(mesh.devices[index]):
                extent = blocks.extents(self.layout, tuple(self.shape))[index]
                shards.append(tf.identity(blocks.trim(block, extent.sizes)))
        return shards

    @property
    def distinct_blocks(self) -> list[tf.Tensor]:
        """One copy of each block. A GradientTape watches these in place of the tensor."""
        firsts = dict.fromkeys(self.layout.first_holders())
        return [self.blocks[first] for first in firsts]

    @property
    def _type_spec(self) -> tf.TypeSpec:
        return _Blocks(self.shape, self.dtype, self.layout.to_string())

    def whole(self) -> tf.Tensor:
        """An ordinary tensor with all the values, on one device."""
        return blocks.join(self.blocks, self.layout, tuple(self.shape))

    def numpy(self) -> Any:
        return (
            self.whole() if self.spec.layout.axes or not self.blocks else self.blocks[0]
        ).numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        if tf.executing_eagerly() or tf.is_symbolic_tensor(self.blocks[0]):
            return tf.convert_to_tensor(self.whole(), dtype)
        # A plain tf.function calls `whole`. A partitioned one finds this tensor by the key.
        spec = tf.TensorSpec(self.shape, self.dtype)
        captured = tf_private.capture_at_call_time(self.whole, spec, key=Capture(self))
        return tf.convert_to_tensor(captured, dtype)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __bool__(self) -> bool:
        return bool(self.whole())

    def __float__(self) -> float:
        return float(self.whole())

    def __int__(self) -> int:
        return int(self.whole())

    def __format__(self, format_spec: str) -> str:
        return format(self.numpy(), format_spec) if format_spec else repr(self)

    def __repr__(self) -> str:
        return f"ShardedTensor(shape={self.shape}, dtype={self.dtype.name}, {self.layout})"


def from_whole(whole: tf.Tensor, layout: Layout) -> ShardedTensor:
    """As `shard`, for an eager tensor that is known to be the same in all processes."""
    spec = TensorSpec(whole.shape, whole.dtype, layout)
    return ShardedTensor(spec, blocks.split(whole, layout, tuple(whole.shape)))


def from_distinct_blocks(spec: TensorSpec, distinct: Sequence[tf.Tensor | None]) -> ShardedTensor:
    """Puts `distinct_blocks` together again. A missing one, as in a gradient, is zero."""
    firsts, local = spec.layout.first_holders(), spec.layout.local_shape(tuple(spec.shape))
    filled = [tf.zeros(local, spec.dtype) if block is None else block for block in distinct]
    own = dict(zip(dict.fromkeys(firsts), map(tf.convert_to_tensor, filled)))
    return ShardedTensor(spec, [own[first] for first in firsts])


class _Blocks(tf.TypeSpec):
    """How TensorFlow takes a ShardedTensor apart, to watch it or pass it to a plain function."""

    value_type = ShardedTensor

    def __init__(self, shape: tf.TensorShape, dtype: tf.DType, layout: str) -> None:
        self.spec = TensorSpec(shape, dtype, Layout.from_string(layout))

    def _serialize(self) -> tuple[Any, ...]:
        return self.spec.shape, self.spec.dtype, self.spec.layout.to_string()

    @property
    def _component_specs(self) -> list[tf.TensorSpec]:
        spec = self.spec
        block = tf.TensorSpec(spec.layout.local_shape(tuple(spec.shape)), spec.dtype)
        return [block] * len(set(spec.layout.first_holders()))

    def _to_components(self, value: ShardedTensor) -> list[tf.Tensor]:
        return value.distinct_blocks

    def _from_components(self, components: Sequence[tf.Tensor]) -> ShardedTensor:
        return from_distinct_blocks(self.spec, components)


class _Gradient(tf_private.CompositeTensorGradient):
    """Tells a GradientTape which tensors to watch, and how to put their gradients together."""

    def get_gradient_components(self, value: ShardedTensor) -> list[tf.Tensor]:
        return value.distinct_blocks

    def replace_gradient_components(self, value: ShardedTensor, gradients: Any) -> Any:
        unconnected = all(gradient is None for gradient in gradients)
        return None if unconnected else from_distinct_blocks(value.spec, gradients)


ShardedTensor.__composite_gradient__ = _Gradient()


class Capture(tuple[int]):
    """The key under which a traced function holds on to a sharded tensor."""

    tensor: ShardedTensor

    def __new__(cls, tensor: ShardedTensor) -> Capture:
        key = super().__new__(cls, [id(tensor)])
        key.tensor = tensor
        return key


def _forward_operator(name: str) -> None:
    """Makes an operator of a ShardedTensor act on the whole tensor."""

    def operator(self: ShardedTensor, *args: Any) -> Any:
        return getattr(tf.convert_to_tensor(self), name)(*args)

    setattr(ShardedTensor, name, operator)


for _name in "add sub mul truediv floordiv mod pow matmul and or xor".split():
    _forward_operator(f"__{_name}__")
    _forward_operator(f"__r{_name}__")
for _name in "neg abs invert lt le gt ge eq ne getitem iter".split():
    _forward_operator(f"__{_name}__")
