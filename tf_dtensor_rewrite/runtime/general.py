"""A function on one pattern of shapes: a single program for all the sizes that fit it."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Graph, Value
from tf_dtensor_rewrite.graph.ir import item_size
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.grappler_like.sizes.facts import Guards
from tf_dtensor_rewrite.grappler_like.sizes.infer_sizes import infer_sizes
from tf_dtensor_rewrite.layouts import Mesh
from tf_dtensor_rewrite.layouts.sizes import Size, evaluate
from tf_dtensor_rewrite.runtime.cluster.executable import executable
from tf_dtensor_rewrite.runtime.patterns import Pattern
from tf_dtensor_rewrite.runtime.pauses import order_stateless_python
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec
from tf_dtensor_rewrite.runtime.tracing import Trace
from tf_dtensor_rewrite.targets.traits import traits_of

LARGE_BYTES = 64 << 20
"""From a block of this size on, the savings of a specialised program are worth its making."""

Values = Mapping[str, int]


def needs_static_sizes(config: Config) -> bool:
    """Whether the config asks for something that can be planned only for known sizes."""
    return config.memory_limit is not None or config.microbatches > 1 or config.uneven == "error"


class GeneralProgram:
    """A function that was traced with the unknown sizes of a pattern, and its per-device program.

    Attributes:
        traced: The function. Its graph is used up.
    """

    def __init__(self, traced: Trace, pattern: Pattern, mesh: Mesh | None, config: Config) -> None:
        self.traced, self._guards = traced, Guards(may_assume=True)
        for param, shape in zip(traced.graph.params, pattern.shapes):
            param.symbolic = None if param.is_static or param.is_handle else shape
        whole = infer_sizes(pipeline.simplify(traced.graph, config), pattern.symbols, self._guards)
        order_stateless_python(whole)
        varying = [value for node in whole.walk() for value in node.outputs if value.symbolic]
        self._shapes = [_given_shape(value) for value in whole.results]
        self._run = self._partition(whole, mesh, config)
        self._block_bytes = set(map(_block_bytes, varying))
        sizes = [size for size, _ in self._block_bytes if isinstance(size, Size)]
        self._symbols = {symbol.name for size in sizes for symbol in size.symbols}

    def _partition(self, whole: Graph, mesh: Mesh | None, config: Config) -> Any:
        # The executable labels its results with the example's sizes, which `run` then corrects.
        shapes = [shape and _evaluated(shape, {}) for shape in self._shapes]
        program = pipeline.partition(whole, mesh, config)
        if any(traits_of(each).needs_static_shapes for each in program.meshes()):
            raise UnsupportedError("its devices need static shapes")
        return executable(program, self.traced.captures, shapes, config)

    def is_right_for(self, values: Values) -> bool:
        return all(evaluate(size, values) >= 0 for size in self._guards.sizes)

    def is_large_for(self, values: Values) -> bool:
        """Whether a tensor whose size varies is large. Of one that an op decides, we guess."""
        guessed = dict.fromkeys(self._symbols, max(values.values())) | dict(values)
        return any(evaluate(size, guessed) >= LARGE_BYTES * k for size, k in self._block_bytes)

    def run(self, values: Values, tensors: Sequence[Any]) -> list[Any]:
        """The flat results for a call's tensors, whose sizes give the symbols these values."""
        results = self._run([*map(_scalar, values.values()), *tensors])
        for index, (result, shape) in enumerate(zip(results, self._shapes)):
            if isinstance(result, ShardedTensor) and any(isinstance(n, Size) for n in shape or ()):
                sizes = _evaluated(shape or (), values)
                sizes = tuple(own if n is None else n for n, own in zip(sizes, result.shape))
                spec = TensorSpec(sizes, result.dtype, result.layout)
                results[index] = ShardedTensor(spec, result.blocks)
        return results  # type: ignore[no-any-return]


def _given_shape(value: Value) -> tuple[Any, ...] | None:
    dims = (None if isinstance(n, Size) and not n.is_given else n for n in value.dims)
    return None if value.shape is None else tuple(dims)


def _evaluated(shape: Sequence[Any], values: Values) -> tuple[Any, ...]:
    return tuple(None if size is None else evaluate(size, values) for size in shape)


def _block_bytes(value: Value) -> tuple[int | Size, int]:
    """A tensor's bytes, and the number of blocks that it is proposed to lie in."""
    items = math.prod(size for size in value.dims if size is not None)
    return items * item_size(value.dtype), math.prod(value.layout.counts) if value.layout else 1


@functools.lru_cache(maxsize=1024)
def _scalar(size: int) -> tf.Tensor:
    return tf_private.host_tensor(np.array(size, np.int32), tf.int32)
