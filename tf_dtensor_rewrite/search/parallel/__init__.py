"""Layouts for a model's weights from its graph, given what each axis of the mesh is for."""

from tf_dtensor_rewrite.search.parallel.kinds import Kinds, check_apart, named_axes
from tf_dtensor_rewrite.search.parallel.layouts import parallel_layouts, sharded_further

__all__ = ["Kinds", "check_apart", "named_axes", "parallel_layouts", "sharded_further"]
