"""The plan of a partitioned function, as figures and for people."""

from tf_dtensor_rewrite.report.program import Program
from tf_dtensor_rewrite.report.records import (
    Collective,
    Fallback,
    FallbackWarning,
    Placement,
    warn_of_large_gathers,
)

__all__ = [
    "Collective",
    "Fallback",
    "FallbackWarning",
    "Placement",
    "Program",
    "warn_of_large_gathers",
]
