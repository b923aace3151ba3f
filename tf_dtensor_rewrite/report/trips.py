"""The former place of `graph.trips`, which the layout search still imports."""

from tf_dtensor_rewrite.graph.trips import repeats, trips

__all__ = ["repeats", "trips"]
