"""The decorator: partitions a function for the shapes and layouts of its arguments, and runs it."""

from __future__ import annotations

import functools
import inspect
import numbers
import weakref
from collections.abc import Callable
from typing import Any, overload

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.layouts import Mesh
from tf_dtensor_rewrite.report import Program
from tf_dtensor_rewrite.runtime.arguments import PRIMITIVES, Arguments
from tf_dtensor_rewrite.runtime.composites import is_sparse, note_dense_shapes
from tf_dtensor_rewrite.runtime.context import is_partitioning
from tf_dtensor_rewrite.runtime.general import GeneralProgram, needs_static_sizes
from tf_dtensor_rewrite.runtime.input_loop import generalise, specialise
from tf_dtensor_rewrite.runtime.patterns import Pattern
from tf_dtensor_rewrite.runtime.programs import Programs
from tf_dtensor_rewrite.runtime.specialisation import Specialisation
from tf_dtensor_rewrite.runtime.tensor import TensorSpec
from tf_dtensor_rewrite.runtime.tracing import trace


@overload
def function(
    fn: Callable[..., Any], *, mesh: Mesh | None = None, config: Config | None = None
) -> Function: ...
@overload
def function(
    *, mesh: Mesh | None = None, config: Config | None = None
) -> Callable[[Callable[..., Any]], Function]: ...
def function(
    fn: Callable[..., Any] | None = None, *, mesh: Mesh | None = None, config: Config | None = None
) -> Any:
    """Partitions a function: it then gives what it gives on one device, computed in blocks.

    Args:
        fn: A Python function, a method, a tf.function or a concrete function.
        mesh: Where values that have no mesh go. By default, that of the first sharded value.
    """
    wrap = functools.partial(Function, mesh=mesh, config=config)
    return wrap if fn is None else wrap(fn)


class Function(tf_private.SaveableAsPlain):
    """A partitioned function. Make one with `function`.

    Args:
        any_size: Whether `fn` is the caller's own, and may be traced as often as needed, with
            known sizes or with unknown ones.

    Attributes:
        plain: The same function for plain TensorFlow. It is what a SavedModel holds.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        mesh: Mesh | None = None,
        config: Config | None = None,
        *,
        any_size: bool = False,
    ) -> None:
        if not callable(fn):
            raise ValueError(f"dr.function takes a function, not {fn!r}. Pass a mesh as mesh=...")
        functools.update_wrapper(self, fn, updated=())
        self.mesh = None if mesh is None else Mesh.convert(mesh)
        self.config = config or Config()
        is_traced = isinstance(fn, tf.types.experimental.Callable)
        self.plain: Any = fn if is_traced else tf.function(fn)
        self._signature = getattr(self.plain, "input_signature", None)
        # A default such as a list may change between calls, so it has to be read like an argument.
        defaults = tf_private.default_arguments(self.plain)
        self._defaults = defaults if not all(map(_is_constant, defaults.values())) else {}
        self._any_size, self._owns_traces = any_size, any_size or not is_traced
        forget = functools.partial(_forget_traces, self.plain if self._owns_traces else None)
        self._programs = Programs(self._patience(), on_drop=forget)
        self._methods: dict[int, Function] = {}

    def _patience(self) -> int | None:
        """How many shapes get programs of their own. None if tf.function traces for each."""
        if needs_static_sizes(self.config):
            return None
        if self._signature is not None or tf_private.has_fixed_traces(self.plain):
            return 1
        # A second shape is often just the short last batch of an epoch.
        return 2 if self._any_size or tf_private.reduces_retracing(self.plain) else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            return self._inline(args, kwargs)
        arguments = self.arguments(args, kwargs)
        if arguments.has_specs:
            raise ValueError("A TensorSpec has no values: it can be lowered, not run.")
        results, pack = self._programs.run(arguments, self)
        return pack(results)

    def lower(self, *args: Any, **kwargs: Any) -> Program:
        """The plan for a call with these arguments, or with TensorSpecs in their place."""
        return self._programs.planned(self.arguments(args, kwargs), self).program

    def result_specs(self, *args: Any, **kwargs: Any) -> Any:
        """What a call would return, with a TensorSpec for each tensor."""
        found = self._programs.planned(self.arguments(args, kwargs), self)
        pairs = zip(found.shapes, found.graph.results)
        return found.pack([TensorSpec(shape, v.dtype, v.layout) for shape, v in pairs])  # type: ignore[arg-type]

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if self._defaults or (self._signature and kwargs):
            args, kwargs = self._bind(args, kwargs)
        if self._signature:  # As in tf.function, it decides the dtypes of arrays and numbers.
            args = (*map(_cast, args, self._signature), *args[len(self._signature) :])
        return Arguments(args, kwargs)

    def _bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments with the defaults filled in, and by position as far as they can be."""
        signature = self.plain.function_type
        given = signature.bind(*args, **kwargs).arguments
        bound = inspect.BoundArguments(signature, {**self._defaults, **given})
        return bound.args, bound.kwargs

    def specialise(self, call: Arguments) -> Specialisation:
        """A new program for just these shapes."""
        tf_private.forget_dead_traces(self.plain)
        traced = trace(self.plain, call)
        if any(map(is_sparse, tf.nest.flatten(call.nest))):
            _, sample = call.without_sizes()
            note_dense_shapes(traced.graph.params, sample.types, sample.features)
        return specialise(traced, call.tensors, self.mesh, self.config)

    def generalise(self, call: Arguments, pattern: Pattern) -> GeneralProgram:
        """A new program for all the shapes of a pattern."""
        tf_private.forget_dead_traces(self.plain)
        try:
            traced = trace(self.plain, call, pattern)
        finally:  # Or else tf.function would use that trace for known sizes too.
            _forget_traces(self.plain if self._any_size else None)
        note_dense_shapes(traced.graph.params, pattern.types, call.without_sizes()[1].features)
        return generalise(traced, call.tensors, pattern, self.mesh, self.config)

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_partitioning() and not tf_private.in_save_context():
            raise UnsupportedError(
                f"The partitioned function {getattr(self, '__name__', '')!r} was called inside a "
                "plain tf.function or strategy.run. Put dr.function on the outermost function."
            )
        return self.plain(*args, **kwargs)

    def saved_function(self) -> Any:
        if isinstance(self.plain, tf.types.experimental.ConcreteFunction):
            raise UnsupportedError(
                f"The partitioned function {self.plain.graph.name!r} wraps a concrete "
                "function, and cannot be saved. Save that concrete function, or wrap a tf.function."
            )
        return self.plain

    def __get__(self, instance: Any, owner: type | None = None) -> Function:
        """As a method: each instance has its own programs, which are freed with it."""
        if instance is None:
            return self
        if (method := self._methods.get(id(instance))) is None:
            method = Function(self.plain.__get__(instance, owner), self.mesh, self.config)
            method = self._methods.setdefault(id(instance), method)
            weakref.finalize(instance, self._methods.pop, id(instance), None)
        return method


def _forget_traces(plain: Any) -> None:
    if plain is not None:
        tf_private.forget_traces(plain)


def _is_constant(default: Any) -> bool:
    return type(default) in PRIMITIVES or isinstance(default, float | tf.DType)


def _cast(arg: Any, spec: Any) -> Any:
    if isinstance(spec, tf.TensorSpec) and isinstance(arg, np.ndarray | numbers.Number | list):
        return tf.convert_to_tensor(arg, spec.dtype)
    return arg
