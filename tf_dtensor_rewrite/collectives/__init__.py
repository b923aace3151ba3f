"""Abstract collectives, their cost, the reshard planner, and the back ends that lower them.

The names below are `dr.collectives`, for use inside `dr.per_device`. The modules are internal.
"""

from tf_dtensor_rewrite.collectives.by_axis import (
    all_gather,
    all_reduce,
    all_to_all,
    axis_index,
    axis_size,
    permute,
    reduce_scatter,
)

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "axis_index",
    "axis_size",
    "permute",
    "reduce_scatter",
]
