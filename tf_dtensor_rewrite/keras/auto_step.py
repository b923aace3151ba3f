"""The steps of a model with `layouts="auto"`, which choose the layouts when they see a batch.

The best layouts depend on the batch, the loss and the optimizer, none of which `distribute` knows.
So the weights start out spread over all devices, and move at the first step and at the first
training step.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_dtensor_rewrite.keras import weights
from tf_dtensor_rewrite.keras.distribution import Distribution
from tf_dtensor_rewrite.keras.steps import Step
from tf_dtensor_rewrite.runtime.resharding import shard
from tf_dtensor_rewrite.runtime.tensor import TensorSpec
from tf_dtensor_rewrite.search import Plan, auto_plan


def step_of(
    step: Callable[..., Any], distribution: Distribution, model: keras.Model, **options: bool
) -> Step:
    """A model's step, partitioned. It searches first if the distribution says so."""
    return (_AutoStep if distribution.search else Step)(step, distribution, model, **options)


class _AutoStep(Step):
    """A step that lays out its model, and then its batches, as the search says."""

    def __init__(
        self,
        step: Callable[..., Any],
        distribution: Distribution,
        model: keras.Model,
        **options: bool,
    ) -> None:
        super().__init__(step, distribution, model, **options)
        assert distribution.search is not None
        self._search, self._traced_for = distribution.search, distribution.search.plan

    def prepare(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        search = self._search
        if search.plan is None or (self._trains and not search.is_final):
            search.plan = self._lay_out(lambda x: self.function.plain(x, *args, **kwargs), data)
            search.is_final = self._trains
        if self._traced_for is not search.plan:  # The old traces hold the old variables.
            self._traced_for, self.function = search.plan, self.partition()
        placements = search.plan.program.placements
        layouts = {p.shape[1:]: p.layout for p in placements if p.role == "input" and p.shape}

        def placed(leaf: Any) -> Any:
            is_dense = isinstance(leaf, tf.Tensor | tf.TensorSpec) and leaf.shape.is_fully_defined()
            if not (
                is_dense and leaf.shape.rank and (layout := layouts.get(tuple(leaf.shape)[1:]))
            ):
                return leaf
            is_spec = isinstance(leaf, tf.TensorSpec)
            return TensorSpec(leaf.shape, leaf.dtype, layout) if is_spec else shard(leaf, layout)

        return tf.nest.map_structure(placed, data)

    def _lay_out(self, step: Callable[[Any], Any], data: Any) -> Plan:
        distribution, options = self._distribution, self._search.options
        plan = auto_plan(
            step,
            data,
            mesh=distribution.mesh,
            memory_limit=options.memory_limit,
            hardware=options.hardware,
            config=distribution.config,
            variables=self._open_variables(),
        )
        chosen = {id(variable): layout for variable, layout in plan.variables}
        groups = [(group, chosen.get(id(group[0]))) for group in self._open_variables()]
        moves = [(variable, layout) for group, layout in groups if layout for variable in group]
        weights.shard_in_place([variable for variable, _ in moves], [k for _, k in moves])
        return plan.map(self._with_weights)

    def _with_weights(self, plan: Plan) -> Plan:
        """The plan with the model's weights as its variables, those that are pinned included."""
        chosen = {id(variable): layout for variable, layout in plan.variables}
        pairs = ((v, chosen.get(id(v)) or weights.layout_of(v)) for v in self._model.weights)
        return dataclasses.replace(plan, variables=tuple((v, k) for v, k in pairs if k))

    def _open_variables(self) -> Iterator[list[keras.Variable]]:
        """Each weight that is not pinned, with its slots. Lazy, since the trace may make those."""
        distribution = self._distribution
        owned = [
            weight
            for weight in self._model.weights
            if getattr(weight, "distribution", None) is distribution
            and not any(pattern.matches(weight.path) for pattern in distribution.patterns)
        ]
        groups = {id(weight): [weight] for weight in owned}
        for optimizer in weights.optimizers(self._model):
            for slot, weight in weights.slots(optimizer, owned):
                groups[id(weight)].append(slot)
        yield from groups.values()
