"""The steps of a model with stages, which cut it when they see the first batch.

How long a layer takes depends on its inputs, so the model's forward pass is traced on that batch,
and each call of a layer gets the estimated time of its ops. The calls are then cut into runs of
nearly equal time, one for each stage. For two stages:

    call      embedding  block_0  block_1  block_2  |  block_3  head
    seconds   0          2        2        2        |  2        4

A weight moves to the stage that reads it first, with its optimizer's state.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_dtensor_rewrite.cost.hardware import Hardware
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph.trips import runs
from tf_dtensor_rewrite.grappler_like import pipeline
from tf_dtensor_rewrite.keras import keras_private, stage_calls, weights
from tf_dtensor_rewrite.keras.parallel import Call, Staged
from tf_dtensor_rewrite.keras.stage_calls import Observer, Placer
from tf_dtensor_rewrite.keras.steps import Step
from tf_dtensor_rewrite.layouts import Mesh
from tf_dtensor_rewrite.runtime.arguments import Arguments
from tf_dtensor_rewrite.runtime.patching import Method
from tf_dtensor_rewrite.runtime.tracing import trace

_SCOPE = re.compile(r"timed_call_(\d+)")
_OVERSIZE = 1.5
"""A layer that takes this many times a stage's share is cut between the layers inside it."""


class StagedStep(Step):
    """A step whose labels go to the last stage."""

    def __init__(
        self, step: Callable[..., Any], staged: Staged, model: keras.Model, **options: bool
    ) -> None:
        def with_labels_on_last_stage(data: Any, *args: Any) -> Any:
            if isinstance(data, tuple | list) and data:
                data = (data[0], *Placer(staged, staged.mesh).move(data[1:], staged.stages[-1]))
            return step(data, *args)

        stage_calls.install()
        super().__init__(with_labels_on_last_stage, staged, model, **options)
        self._staged = staged

    def prepare(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        data = super().prepare(data, *args, **kwargs)
        if not self._staged.stage_of:
            _cut(self._model, self._staged, data)
        return data


@dataclasses.dataclass
class _Timed:
    """A call of a layer, with the time of all its ops, and the calls inside it."""

    call: Call
    is_container: bool
    seconds: float = 0
    inner: list["_Timed"] = dataclasses.field(default_factory=list)

    def units(self, share: float) -> Iterator["_Timed"]:
        """The calls between which a cut may be made."""
        if self.inner and (self.is_container or self.seconds > _OVERSIZE * share):
            for each in self.inner:
                yield from each.units(share)
        else:
            yield self


class _Recorder(Observer):
    """Puts each call of a layer in a name scope, by which its ops are found again.

    Attributes:
        calls: In the order in which they start. The first stands for the whole run.
        first_reads: For each weight, by id, how many calls had started when it was first read.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls = [_Timed((0, 0), is_container=True)]
        self.first_reads: dict[int, int] = {}
        self._open = self.calls[:]

    def call(self, run: Method, operation: keras.Operation, args: Any, kwargs: Any) -> Any:
        if not isinstance(operation, keras.Layer):
            return run(operation, *args, **kwargs)
        is_container = isinstance(operation, keras.Function | keras.Sequential)
        timed = _Timed(self.identify(operation), is_container)
        self._open[-1].inner.append(timed)
        self._open.append(timed)
        self.calls.append(timed)
        with tf.name_scope(f"timed_call_{len(self.calls) - 1}"):
            outputs = run(operation, *args, **kwargs)
        self._open.pop()
        return outputs

    def read(self, weight: weights.Weight, value: tf.Tensor) -> tf.Tensor:
        self.first_reads.setdefault(id(weight), len(self.calls))
        return value


def _cut(model: keras.Model, staged: Staged, data: Any) -> None:
    """Gives each call its stage, and moves the weights."""
    recorder, stages = _time_calls(model, data), staged.stages
    whole = recorder.calls[0]
    # Under the interleaved schedule, a micro-batch passes through the stages twice.
    count = len(stages) * (2 if staged.config.schedule == "interleaved" else 1)
    units = list(whole.units(whole.seconds / count))
    if len(units) < count:
        raise UnsupportedError(
            f"The model {model.name!r} is to be cut into {count} parts for {len(stages)} stages, "
            f"but it calls only {len(units)} layer(s) between which to cut. Use fewer stages."
        )
    parts = balanced_parts([unit.seconds for unit in units], count)
    stage_of = {unit.call: stages[part % len(stages)] for unit, part in zip(units, parts)}
    running = [stages[0]]  # The stage that runs, by the number of calls that have started.
    for timed in recorder.calls:
        running.append(stage_of.get(timed.call, running[-1]))
    reads = (recorder.first_reads.get(id(keras_private.storage(w)), 0) for w in model.weights)
    _move_weights(model, staged, [running[started] for started in reads])
    staged.stage_of.update(stage_of)
    if getattr(model, "generate_function", None):  # It holds on to the weights as they lay.
        model.generate_function = None


def _time_calls(model: keras.Model, data: Any) -> _Recorder:
    recorders: list[_Recorder] = []

    def forward(data: Any) -> Any:
        recorders.append(_Recorder())  # A trace that makes variables is followed by another.
        return recorders[-1].watch(lambda: model.predict_step(data))

    graph = pipeline.simplify(trace(forward, Arguments((data,), {})).graph)
    calls, hardware, numbers = recorders[-1].calls, Hardware(), list[int]()
    for node, times in runs(graph):
        # An op in a loop or a branch has a name of its own, and goes with the op before it.
        numbers = list(map(int, _SCOPE.findall(node.origin.name))) or numbers
        for number in {0, *numbers}:
            calls[number].seconds += times * hardware.node_seconds(node)
    return recorders[-1]


def balanced_parts(costs: Sequence[float], count: int) -> list[int]:
    """Cuts a sequence into `count` runs, and returns each item's. The longest run is least.

    Of several ways to achieve that, it takes the one with the least sum of squares. It is a dynamic
    program: the best cut of a prefix into k runs extends a best cut of a shorter one into k - 1.
    """
    sums = [0.0, *itertools.accumulate(costs)]
    best: dict[int, tuple[float, float, list[int]]] = {0: (0, 0, [])}  # By the prefix's length.
    for _ in range(count):
        shorter, best = best, {}
        for end in range(min(shorter) + 1, len(sums)):
            best[end] = (math.inf, math.inf, [])
            for start, (longest, squares, lengths) in shorter.items():
                run = sums[end] - sums[start]
                if (
                    start < end
                    and (score := (max(longest, run), squares + run**2)) <= best[end][:2]
                ):
                    best[end] = (*score, [*lengths, end - start])
    return [part for part, length in enumerate(best[len(costs)][2]) for _ in range(length)]


def _move_weights(model: keras.Model, staged: Staged, stages: Sequence[Mesh]) -> None:
    pairs = zip(model.weights, map(weights.layout_of, model.weights), stages)
    moves = [(w, staged.on_stage(k, stage)) for w, k, stage in pairs if k and k.mesh == staged.mesh]
    weights.shard_in_place([weight for weight, _ in moves], [layout for _, layout in moves])
    for optimizer in weights.optimizers(model):
        weights.shard_slots(optimizer, model.weights)
    for variable in weights.sharded_state(model):
        if variable.layout.mesh in staged.stages:
            variable.model_mesh = staged.mesh
