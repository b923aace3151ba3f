"""The options of `layouts="auto"`, and what its search has found so far."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tf_dtensor_rewrite.search import Hardware, Plan


@dataclasses.dataclass(frozen=True, kw_only=True)
class Auto:
    """Stands for `layouts="auto"`, with options.

    Attributes:
        memory_limit: The most bytes that a device may hold in a step.
        hardware: The rates by which time is estimated.
        pinned: Layouts that the search must keep, as a mapping or a LayoutMap.
    """

    memory_limit: float | None = None
    hardware: Hardware | None = None
    pinned: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Search:
    """Shared by all the weights and steps of a model.

    Attributes:
        plan: The latest, by which the weights now lie.
        is_final: Whether that was for a training step, after which the weights stay put.
    """

    options: Auto
    plan: Plan | None = None
    is_final: bool = False
