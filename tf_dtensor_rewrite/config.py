"""The options of the pipeline."""

import dataclasses
import numbers
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, get_args

Collectives = Literal["auto", "local", "raw_ops", "xla"]
Uneven = Literal["pad", "error"]
PipelineSchedule = Literal["auto", "gpipe", "1f1b", "interleaved", "zero_bubble"]

_BF16_VARIABLE = "DTENSOR_REDUCE_IN_BFLOAT16_MAX_GROUP_SIZE"


def _default_bf16_max_group_size() -> int:
    text = os.environ.get(_BF16_VARIABLE, "").strip() or "8"
    if not text.isdecimal():
        raise ValueError(f"{_BF16_VARIABLE} is {text!r}; set it to a number of devices, as 8.")
    return int(text)


def _is_at_least(value: Any, kind: type, least: int) -> bool:
    is_of_kind = isinstance(value, kind) and not isinstance(value, bool)
    return is_of_kind and bool(value >= least)


def _are_names(names: Any) -> bool:
    return isinstance(names, Sequence) and all(isinstance(name, str) for name in names)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """How a function is partitioned. No option changes what it computes, but for rounding.

    Attributes:
        collectives: The back end. "auto" takes "local" for the CPUs of one process, "xla" for
            TPUs, and "raw_ops" otherwise.
        fuse: Whether XLA compiles clusters of ops: on CPUs where that is faster, and on GPUs
            where `jit_compile=True` asks for it.
        memory_limit: The most bytes that the plan may give a device. The program is split in time
            and recomputed until its plan fits. A real run can take more than its plan.
        microbatches: Into how many parts the batch is split in time.
        schedule: The order in which the stages of a pipeline run those parts.
        sequence_parallel: The axis of tensor parallelism, or the axes. The tokens are split over
            them between sharded layers, which saves memory at the same traffic.
        uneven: Whether a size that its shard count does not divide is padded or refused.
        bf16_max_group_size: The most devices that add bfloat16 values without going to float32.
            By default DTENSOR_REDUCE_IN_BFLOAT16_MAX_GROUP_SIZE, or else 8.
        oplist: Op types whose chains are outlined into functions, as a sequence or "AddV2,Sub".
        cluster_policy: Proposes clusters to outline: takes a graph, and yields lists of its nodes.
        compile_clusters: Whether XLA compiles the clusters of `oplist` and `cluster_policy`.
        after_pass: Called with the name of each pass and the graph that it made, which it must
            not change.
    """

    collectives: Collectives = "auto"
    fuse: bool = True
    memory_limit: float | None = None
    microbatches: int = 1
    schedule: PipelineSchedule = "auto"
    sequence_parallel: str | Sequence[str] = ()
    uneven: Uneven = "pad"
    bf16_max_group_size: int = dataclasses.field(default_factory=_default_bf16_max_group_size)
    oplist: str | Sequence[str] = ()
    cluster_policy: Callable[[Any], Iterable[Sequence[Any]]] | None = None
    compile_clusters: bool = False
    after_pass: Callable[[str, Any], object] | None = None

    def __post_init__(self) -> None:
        literals = {"collectives": Collectives, "uneven": Uneven, "schedule": PipelineSchedule}
        for field, choices in literals.items():
            known = get_args(choices)
            self._require(field, getattr(self, field) in known, f"choose from {known}")
        for field in ("fuse", "compile_clusters"):
            self._require(field, getattr(self, field) in (True, False), "give True or False")
        for field in ("cluster_policy", "after_pass"):
            value = getattr(self, field)
            self._require(field, value is None or callable(value), "give a function or None")
        is_count = _is_at_least(self.bf16_max_group_size, numbers.Integral, 0)
        self._require("bf16_max_group_size", is_count, "give a number of devices, as 8")
        is_count = _is_at_least(self.microbatches, numbers.Integral, 1)
        self._require("microbatches", is_count, "give a whole number from 1 up, as 8")
        is_limit = self.memory_limit is None or _is_at_least(self.memory_limit, numbers.Real, 1)
        self._require("memory_limit", is_limit, "give the bytes that a device may hold, as 16e9")
        names = self.oplist.split(",") if isinstance(self.oplist, str) else self.oplist
        self._require("oplist", _are_names(names), "give op types, as ('AddV2', 'Sub')")
        types = tuple(name.strip().removeprefix("tf.") for name in names if name.strip())
        object.__setattr__(self, "oplist", types)
        given = self.sequence_parallel
        axes = (given,) if isinstance(given, str) else given
        self._require("sequence_parallel", _are_names(axes), "give a mesh axis, as 'model'")
        object.__setattr__(self, "sequence_parallel", tuple(axes))

    def _require(self, field: str, holds: bool, advice: str) -> None:
        if not holds:
            raise ValueError(f"Config.{field} is {getattr(self, field)!r}; {advice}.")
