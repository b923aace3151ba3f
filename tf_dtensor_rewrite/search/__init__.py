"""Chooses layouts: an integer program proposes plans, and their lowered programs judge them."""

from tf_dtensor_rewrite.cost.hardware import Hardware
from tf_dtensor_rewrite.search.api import auto_layouts, auto_plan
from tf_dtensor_rewrite.search.candidates import search
from tf_dtensor_rewrite.search.plan import Plan

__all__ = ["Hardware", "Plan", "auto_layouts", "auto_plan", "search"]
