"""A function on one pattern of shapes, which serves all the sizes that fit it.

CPUs and GPUs run a single program, which is told the sizes. A TPU needs static shapes, so there the
arguments are padded to powers of two, and each of those has a program that masks the padding.
"""

import abc
import dataclasses
import functools
import logging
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
from tf_dtensor_rewrite.grappler_like.lower.span_processes import is_shared
from tf_dtensor_rewrite.grappler_like.sizes.facts import Guards
from tf_dtensor_rewrite.grappler_like.sizes.infer_sizes import infer_sizes
from tf_dtensor_rewrite.grappler_like.sizes.pad_sizes import pad_sizes
from tf_dtensor_rewrite.layouts import Mesh, Shape
from tf_dtensor_rewrite.layouts.sizes import Size, evaluate
from tf_dtensor_rewrite.runtime import blocks
from tf_dtensor_rewrite.runtime.cache import Cache
from tf_dtensor_rewrite.runtime.cluster.executable import executable
from tf_dtensor_rewrite.runtime.cut_results import cut_results, with_padded_results
from tf_dtensor_rewrite.runtime.patterns import Pattern
from tf_dtensor_rewrite.runtime.pauses import order_stateless_python
from tf_dtensor_rewrite.runtime.specialisation import Specialisation
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec, from_whole
from tf_dtensor_rewrite.runtime.tracing import Trace
from tf_dtensor_rewrite.targets.traits import traits_of

LARGE_BYTES = 64 << 20
"""From a block of this size on, the savings of a specialised program are worth its making."""

_LEAST_CAPACITY, _MOST_PADDED_PROGRAMS = 8, 32

Values = Mapping[str, int]
"""The value of each symbol in one call, by name."""

log = logging.getLogger("tf_dtensor_rewrite")


def needs_static_sizes(config: Config) -> bool:
    """Whether the config asks for something that can be planned only for known sizes."""
    return config.memory_limit is not None or config.microbatches > 1 or config.uneven == "error"


class GeneralProgram(abc.ABC):
    """A function that was traced with the unknown sizes of a pattern.

    Attributes:
        traced: The function, with its graph simplified and in terms of the pattern's symbols.
    """

    def __init__(self, traced: Trace, pattern: Pattern, config: Config) -> None:
        for param, shape in zip(traced.graph.params, pattern.shapes):
            param.symbolic = None if param.is_static or param.is_handle else shape
        self._guards = Guards(may_assume=True)
        whole, self._padded = with_padded_results(pipeline.simplify(traced.graph, config))
        whole = infer_sizes(whole, pattern.symbols, self._guards)
        self.traced = dataclasses.replace(traced, graph=whole)
        self._result_shapes = list(map(_given_shape, whole.results))

    def is_right_for(self, values: Values) -> bool:
        return self._guards.hold(values)

    @abc.abstractmethod
    def suits(self, values: Values) -> bool:
        """Whether it should run a call that it is right for, or a specialised program should."""

    @abc.abstractmethod
    def run(self, values: Values, tensors: Sequence[Any]) -> list[Any]:
        """The flat results for a call's tensors."""


def general_program(
    traced: Trace, pattern: Pattern, mesh: Mesh | None, config: Config
) -> GeneralProgram:
    is_padded = _needs_static_shapes([mesh, *traced.graph.meshes()])
    return (_Padded if is_padded else _Dynamic)(traced, pattern, mesh, config)


def _needs_static_shapes(meshes: Sequence[Mesh | None]) -> bool:
    return any(traits_of(mesh).needs_static_shapes for mesh in meshes)


class _Dynamic(GeneralProgram):
    """One per-device program, whose blocks have the sizes of each call."""

    def __init__(self, traced: Trace, pattern: Pattern, mesh: Mesh | None, config: Config) -> None:
        super().__init__(traced, pattern, config)
        whole = self.traced.graph
        self._never_zero = {size for param in whole.params for size in _dense_sizes(param)}
        order_stateless_python(whole)
        varying = [value for node in whole.walk() for value in node.outputs if value.symbolic]
        program = pipeline.partition(whole, mesh, config)
        if _needs_static_shapes(program.meshes()):
            raise UnsupportedError("a part of it runs on devices that need static shapes")
        # The executable labels its results with the example's sizes, which `run` then corrects.
        shapes = [shape and _evaluated(shape, {}) for shape in self._result_shapes]
        self._run = executable(program, traced.captures, shapes, config)
        self._is_shared = is_shared(program)
        self._block_bytes = set(map(_block_bytes, varying))
        sizes = [size for size, _ in self._block_bytes if isinstance(size, Size)]
        self._names = {symbol.name for size in sizes for symbol in size.symbols}
        self.traced = dataclasses.replace(traced, graph=Graph())  # It is used up.

    def suits(self, values: Values) -> bool:
        """No tensor that varies may be large. A size that an op decides counts as the largest.

        Kernels have their own ways with empty tensors, so only a feature may be without values.
        """
        if not all(evaluate(size, values) for size in self._never_zero):
            return False
        guessed = dict.fromkeys(self._names, max(values.values())) | dict(values)
        return all(evaluate(size, guessed) < LARGE_BYTES * k for size, k in self._block_bytes)

    def run(self, values: Values, tensors: Sequence[Any]) -> list[Any]:
        results = self._run([*map(_scalar, values.values()), *tensors])
        for index, (result, shape) in enumerate(zip(results, self._result_shapes)):
            if isinstance(result, ShardedTensor) and _varies(shape):
                pairs = zip(_evaluated(shape or (), values), result.shape)
                sizes = [measured if size is None else size for size, measured in pairs]
                spec = TensorSpec(sizes, result.dtype, result.layout)
                results[index] = ShardedTensor(spec, result.blocks)
        return cut_results(results, self._padded, self._is_shared)


class _Padded(GeneralProgram):
    """A static program for each set of powers of two."""

    def __init__(self, traced: Trace, pattern: Pattern, mesh: Mesh | None, config: Config) -> None:
        super().__init__(traced, pattern, config)
        self._shapes, self._mesh, self._config = pattern.shapes, mesh, config
        self._programs = Cache[tuple[Specialisation | None, Guards]](_MOST_PADDED_PROGRAMS)

    def suits(self, values: Values) -> bool:
        """Some ops raise for an empty tensor, which padding would hide."""
        program, guards = self._program(_capacities(values))
        return program is not None and all(values.values()) and guards.hold(values)

    def _program(self, capacities: Values) -> tuple[Specialisation | None, Guards]:
        if found := self._programs.get(key := tuple(capacities.values())):
            return found
        guards, program = Guards(may_assume=True), None
        try:
            padded = pad_sizes(self.traced.graph, capacities, guards)
            traced = dataclasses.replace(self.traced, graph=padded)
            program = Specialisation(traced, self._mesh, self._config)
        except ValueError as error:
            log.info("Each size up to %s gets its own program, since %s", key, error)
        return self._programs.put(key, (program, guards))

    def run(self, values: Values, tensors: Sequence[Any]) -> list[Any]:
        program, _ = self._program(capacities := _capacities(values))
        assert program is not None
        padded = [_resized(x, shape, capacities) for x, shape in zip(tensors, self._shapes)]
        results = program.run([*map(_scalar, values.values()), *padded])
        results = [_resized(x, shape, values) for x, shape in zip(results, self._result_shapes)]
        return cut_results(results, self._padded, is_shared(program.graph))


def _dense_sizes(param: Value) -> list[Size]:
    """The sizes that vary, but for the length of what may be a feature's values or indices."""
    is_feature = param.rank == 1 or (param.rank == 2 and param.dtype is tf.int64)
    return [size for size in param.dims[int(is_feature) :] if isinstance(size, Size)]


def _capacities(values: Values) -> Values:
    return {name: max(1 << (n - 1).bit_length(), _LEAST_CAPACITY) for name, n in values.items()}


def _resized(tensor: Any, shape: Shape | None, values: Values) -> Any:
    """A tensor, sharded or not, padded or trimmed to what its shape comes to."""
    if not _varies(shape) or (sizes := _evaluated(shape or (), values)) == tuple(tensor.shape):
        return tensor
    if isinstance(tensor, ShardedTensor):
        return from_whole(_resized(tensor.whole(), shape, values), tensor.layout)
    with blocks.on_host():
        return blocks.trim(blocks.pad(tensor, tuple(tensor.shape), sizes), sizes)


def _varies(shape: Shape | None) -> bool:
    return any(isinstance(size, Size) for size in shape or ())


def _given_shape(value: Value) -> Shape | None:
    dims = (None if isinstance(n, Size) and not n.is_given else n for n in value.dims)
    return None if value.shape is None else tuple(dims)


def _evaluated(shape: Shape, values: Values) -> Shape:
    return tuple(None if size is None else evaluate(size, values) for size in shape)


def _block_bytes(value: Value) -> tuple[int | Size, int]:
    """A tensor's bytes, and the number of blocks that it is proposed to lie in."""
    items = math.prod(size for size in value.dims if size is not None)
    return items * item_size(value.dtype), math.prod(value.layout.counts) if value.layout else 1


@functools.lru_cache(maxsize=1024)
def _scalar(size: int) -> tf.Tensor:
    return tf_private.host_tensor(np.array(size, np.int32), tf.int32)
