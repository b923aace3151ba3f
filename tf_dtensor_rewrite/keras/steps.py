"""The partitioned functions that stand in for a model's train, test and predict functions."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_dtensor_rewrite.keras import graph_layouts, processes
from tf_dtensor_rewrite.keras.distribution import Distribution
from tf_dtensor_rewrite.layouts import Mesh
from tf_dtensor_rewrite.report import Program
from tf_dtensor_rewrite.runtime import composites
from tf_dtensor_rewrite.runtime.function import Function
from tf_dtensor_rewrite.runtime.resharding import relayout
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor


class Step:
    """A function of one batch, partitioned. Like Keras's own, it returns ordinary tensors.

    Args:
        trains: Whether it is the training step.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        distribution: Distribution,
        model: keras.Model,
        *,
        trains: bool = False,
        autograph: bool = False,
        jit_compile: bool = False,
    ) -> None:
        def split(tensor: Any) -> Any:
            if composites.has_rows(tensor):
                layout = distribution.batch_layout((2,) * (composites.layout_rank(tensor) or 0))
                rows = layout and layout.whole().with_dim(0, layout.dims[0])
                return relayout(tensor, rows) if rows else tensor
            if not isinstance(tensor, tf.Tensor):
                return tensor
            # A batch whose size varies is split, even though some may have a single example.
            layout = distribution.batch_layout(tuple(2 if n is None else n for n in tensor.shape))
            return relayout(tensor, layout) if layout else tensor

        def on_batch(data: Any, *args: Any, **kwargs: Any) -> Any:
            return step(tf.nest.map_structure(split, data), *args, **kwargs)

        def partition() -> Function:
            traced = tf.function(on_batch, autograph=autograph, jit_compile=jit_compile or None)
            config = distribution.training_config() if trains else distribution.config
            return Function(traced, distribution.mesh, config, any_size=True)

        self.partition, self.function = partition, partition()
        self._distribution, self._model, self._trains = distribution, model, trains
        self._is_first_batch = True

    def __call__(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        return self.run(processes.unknown_source, data, *args, **kwargs)

    def run(self, source: processes.Source, data: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls the function on a batch, which in a cluster may differ by chance from others'."""
        mesh, layout_of = self._distribution.mesh, self._distribution.batch_layout
        data = processes.agreed(tf.nest.map_structure(_present, data), mesh, layout_of, source)
        data = self.prepare(data, *args, **kwargs)
        return tf.nest.map_structure(
            lambda x: _whole(x, mesh), self.function(data, *args, **kwargs)
        )

    def lower(self, data: Any, *args: Any, **kwargs: Any) -> Program:
        """The plan for a call with these arguments."""
        data = self.prepare(data, *args, **kwargs)
        return self.function.lower(data, *args, **kwargs)

    def prepare(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        """The batch as the function takes it. Weights that wait for a graph get this step's."""
        if self._is_first_batch:
            traced = self.partition().plain
            graph_layouts.settle(self._model, lambda batch: traced(batch, *args, **kwargs), data)
            self._is_first_batch = False
        return data


def _present(item: Any) -> Any:
    """Keras's datasets hold an empty Optional where the user passed None."""
    return None if isinstance(item, tf.experimental.Optional) else item


def _whole(item: Any, mesh: Mesh) -> Any:
    if isinstance(item, composites.ShardedComposite):
        return composites.packed(item.type_spec, [_whole(part, mesh) for part in item.components])
    return processes.whole(item, mesh) if isinstance(item, ShardedTensor) else item


def over_iterator(step: Step, count: int) -> Callable[[Iterator[Any]], Any]:
    """What `fit` and `evaluate` call: it runs up to `count` steps and returns the last logs."""

    def run(iterator: Iterator[Any]) -> Any:
        source = processes.current_source.get()
        logs = [step.run(source, data) for data in itertools.islice(iterator, count)]
        if not logs:
            raise StopIteration
        return logs[-1]

    return run


def over_batches(step: Step) -> Callable[[Sequence[Any]], Any]:
    """What `predict` calls: it runs a step on each batch and joins the outputs."""

    def run(batches: Sequence[Any]) -> Any:
        first, *others = (step.run(processes.current_source.get(), data) for data in batches)
        if not others:
            return first
        return keras.tree.map_structure(lambda *parts: keras.ops.concatenate(parts), first, *others)

    return run
