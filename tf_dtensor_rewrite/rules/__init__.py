"""What each op means for sharding, as data. Each file here is imported and registers its rules."""

import importlib
import pkgutil

from tf_dtensor_rewrite.rules.rule import RULES, Rule, register_rule, rule_for
from tf_dtensor_rewrite.rules.site import Site

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["RULES", "Rule", "Site", "register_rule", "rule_for"]
