"""A rule says how an op's dimensions relate. The table of rules is the package's one global."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.rules import varying
from tf_dtensor_rewrite.rules.notation import Factors, bind, parse

if TYPE_CHECKING:
    from tf_dtensor_rewrite.rules.site import Site

Outputs = Value | Sequence[Value]

_REDUCTIONS = ("Add", "Mul", "Max", "Min", "Any", "All", None)


@dataclasses.dataclass(frozen=True)
class Rule:
    """How an op may be divided among devices. Most rules need only the mapping.

    Attributes:
        mapping: The factors of each operand and result, in the notation of `notation.py`.
        whole: Factors that must not be sharded.
        reduction: How the devices' results combine when a factor that they lack is sharded: "Add",
            "Mul", "Max", "Min", "Any" or "All". None if `lower` combines them itself.
        linear: Operands in which the op is linear together, so that a pending sum can pass.
        padding: For operands whose padding could raise an error, a harmless value to put there,
            or a function `(b, block)` that builds one.
        shape_operand: An operand that holds the result's shape, and gets the block's instead.
        lower: Builds the per-device ops, where running the op itself on the blocks will not do.
        awkward: Factors that the op cannot have sharded, but its decomposition can.
        decompose: Builds the op from others, on whole tensors: `decompose(b, node, *operands)`.
    """

    mapping: str
    whole: str = ""
    reduction: str | None = "Add"
    linear: tuple[int, ...] = ()
    padding: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    shape_operand: int | None = None
    lower: Callable[[Site], Outputs] | None = None
    awkward: str = ""
    decompose: Callable[..., Outputs] | None = None

    def __post_init__(self) -> None:
        parse(self.mapping)
        if self.reduction not in _REDUCTIONS:
            raise ValueError(f"A rule's reduction is one of {_REDUCTIONS}, not {self.reduction!r}.")
        if stray := set(self.whole + self.awkward) - set(self.mapping):
            raise ValueError(f"The mapping {self.mapping!r} has no factor {min(stray)!r}.")


RuleMaker = Callable[[Node], Rule | str | None]
"""Makes the rule for one node from its attributes, shapes and constants; None if there is none."""

RULES: dict[str, Rule | RuleMaker] = {}

_Maker = TypeVar("_Maker", bound=RuleMaker)


def register_rule(op_type: str, rule: str | Rule | RuleMaker) -> None:
    """Gives an op type, or several parted by spaces, a sharding rule.

    The rule replaces any that the op had, in functions that are partitioned from then on.

    Args:
        op_type: The op's registered name, such as "MatMul".
        rule: A mapping such as "mk,kn->mn", a Rule, or a function that makes either from a node.
    """
    if not isinstance(op_type, str) or not op_type.split():
        raise ValueError(f"Name the op by its registered type, such as 'MatMul', not {op_type!r}.")
    if not isinstance(rule, str | Rule) and not callable(rule):
        raise ValueError(f"A rule is a string such as 'mk,kn->mn', a Rule or a function: {rule!r}.")
    entry = Rule(rule) if isinstance(rule, str) else _ranked(rule) if callable(rule) else rule
    RULES.update(dict.fromkeys(op_type.split(), entry))


def _ranked(make: RuleMaker) -> RuleMaker:
    @functools.wraps(make)
    def make_if_ranked(node: Node) -> Rule | str | None:
        unranked = any(value.shape is None for value in (*node.inputs, *node.outputs))
        return None if unranked else make(node)

    return make_if_ranked


def rule(op_types: str, *, any_rank: bool = False) -> Callable[[_Maker], _Maker]:
    """Registers the decorated function.

    Args:
        any_rank: Whether it also sees nodes with an operand or a result of unknown rank.
    """

    def register(make: _Maker) -> _Maker:
        RULES.update(dict.fromkeys(op_types.split(), make if any_rank else _ranked(make)))
        return make

    return register


def rule_for(node: Node) -> tuple[Rule, Factors] | None:
    """The node's rule, and the factors of its dimensions. None if it must run on whole tensors."""
    found = RULES.get(node.op)
    operands = tuple([varying.shape_to_bind(node, value) for value in node.inputs])
    results = tuple([varying.shape_to_bind(node, value) for value in node.outputs])
    if callable(found):
        made = found(node)
        found = Rule(made) if isinstance(made, str) else made
    if found is None:
        return None
    try:
        factors = bind(found.mapping, found.whole, operands, results)
    except ValueError as error:
        raise ValueError(f"{node.origin}: {error}") from None
    if factors and factors.varying:
        factors = varying.restricted(factors, node.op, found.lower is not None, found.awkward)
    return (found, factors) if factors else None


def build(make: Callable[..., Outputs], *args: Builder | Node | Value | Site) -> list[Value]:
    """Calls a rule's `lower` or `decompose`, which may return one value or several."""
    outputs = make(*args)
    return [outputs] if isinstance(outputs, Value) else list(outputs)
