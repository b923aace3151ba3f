"""The options of the pipeline."""

import dataclasses
from typing import Literal, get_args

Collectives = Literal["auto", "local", "raw_ops", "xla"]
Uneven = Literal["pad", "error"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """How a function is partitioned. No option changes what it computes.

    Attributes:
        collectives: The back end. "auto" takes "local" for the CPUs of one process, "xla" for
            TPUs, and "raw_ops" otherwise.
        fuse: Whether to hand clusters of ops to XLA where that is faster.
        uneven: Whether a size that its shard count does not divide is padded or refused.
    """

    collectives: Collectives = "auto"
    fuse: bool = True
    uneven: Uneven = "pad"

    def __post_init__(self) -> None:
        for field, choices in (("collectives", Collectives), ("uneven", Uneven)):
            if (value := getattr(self, field)) not in get_args(choices):
                raise ValueError(f"Config.{field} is {value!r}; choose from {get_args(choices)}.")
