"""What each op means for sharding, as data. Importing a family's file registers its rules."""

from tf_dtensor_rewrite.rules import (  # noqa: F401
    contraction,
    elementwise,
    indexing,
    reduction,
    shapes,
    softmax,
    variables,
)
from tf_dtensor_rewrite.rules.rule import RULES, Rule, register_rule, rule_for
from tf_dtensor_rewrite.rules.site import Site

__all__ = ["RULES", "Rule", "Site", "register_rule", "rule_for"]
