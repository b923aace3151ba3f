"""docs/ops.md lists the rules as they are."""

import re

from docs import generate_ops
from tf_dtensor_rewrite.rules import RULES

PAGE = generate_ops.PAGE.read_text(encoding="utf-8")


def test_the_table_is_current():
    assert generate_ops.page() == PAGE, "Run `python -m docs.generate_ops`."


def test_the_table_names_every_op_that_has_a_rule():
    assert not set(RULES) - set(re.findall(r"\w+", PAGE.partition(generate_ops.HEADING)[2]))
