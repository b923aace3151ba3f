"""The plan of a partitioned function, as figures and for people."""

from tf_dtensor_rewrite.report.program import Collective, Fallback, Program

__all__ = ["Collective", "Fallback", "Program"]
