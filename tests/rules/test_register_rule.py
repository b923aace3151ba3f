"""Users give ops rules in the notation that the built-in ones use."""

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import XY, T, compare, kinds
from tf_dtensor_rewrite.rules import RULES

A = T((7, 5), "-x")


@pytest.fixture(autouse=True)
def restored_rules():
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)


def product(a, b):
    return tf.raw_ops.SparseMatMul(a=a, b=b)


def test_a_mapping_turns_a_fallback_into_a_partial_sum():
    operands = T((6, 7), "yx"), T((7, 3), "x-")
    assert list(compare(product, *operands, mesh=XY).fallbacks) == ["SparseMatMul"]
    dr.register_rule("SparseMatMul", "mk,kn->mn")
    program = compare(product, *operands, mesh=XY, out="y-")
    assert (list(program.fallbacks), kinds(program)) == ([], ["all_reduce"])


def test_a_function_makes_the_rule_from_attributes():
    dr.register_rule("SparseMatMul", lambda n: "km,kn->mn" if n.attrs["transpose_a"] else None)
    program = compare(
        lambda a: tf.raw_ops.SparseMatMul(a=a, b=a, transpose_a=True), T((7, 3), "x-")
    )
    assert kinds(program) == ["all_reduce"]


def test_a_factor_that_must_stay_whole_is_gathered():
    dr.register_rule("SparseMatMul", dr.Rule("mk,kn->mn", whole="k"))
    assert "all_reduce" not in kinds(compare(product, A, T((5, 3), "x-")))


def test_a_reduction_other_than_a_sum_ignores_the_padding():
    dr.register_rule("NthElement", dr.Rule("...k->...", reduction="Min"))
    program = compare(lambda a: tf.raw_ops.NthElement(input=a * a + 1, n=0), A)
    assert kinds(program) == ["all_reduce"]


def test_a_dimension_of_several_factors_is_not_split_inside_the_major_one():
    dr.register_rule("SpaceToDepth", dr.Rule("n(hs)__->nh__", whole="s"))
    compare(lambda x: tf.nn.space_to_depth(x, 2), T((1, 10, 4, 1), "-x--"), out="-x--")


def test_a_mapping_of_the_wrong_rank_is_refused_with_the_source_line():
    dr.register_rule("SparseMatMul", "bmk,kn->bmn")
    with pytest.raises(ValueError, match=r"(?s)SparseMatMul.*test_register_rule.py.*'bmk'"):
        compare(product, A, T((5, 3)))


def test_a_mapping_that_the_op_does_not_follow_is_refused():
    dr.register_rule("SparseMatMul", "m_,*->mn")
    with pytest.raises(ValueError, match=r"(?s)SparseMatMul.*block of shape"):
        compare(product, T((8, 5)), T((5, 8)), out="-x")


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda: dr.register_rule("SparseMatMul", "mk,kn"), "Cannot parse"),
        (lambda: dr.register_rule("SparseMatMul", "m(k->m"), "Cannot parse"),
        (lambda: dr.register_rule("SparseMatMul", 3), "A rule is"),
        (lambda: dr.register_rule(tf.raw_ops.SparseMatMul, "a->a"), "registered type"),
        (lambda: dr.Rule("ab->a", reduction="sum"), "one of"),
        (lambda: dr.Rule("ab->a", whole="c"), "no factor 'c'"),
    ],
)
def test_a_malformed_rule_is_refused_at_once(register, message):
    with pytest.raises(ValueError, match=message):
        register()
