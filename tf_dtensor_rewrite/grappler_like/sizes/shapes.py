"""Finds the sizes of an op's results in terms of those of its operands.

A few ops compute with sizes, and are written out here. Every other op either passes a size on or
adds a constant to it, or else makes a new one. TensorFlow's own shape function tells which: it is
asked with that size very large and as small as can be, and with all the others unknown. For a
VALID convolution of width 3 over [n0, n1, 8]:

    [16777216, ?, 8] -> [16777216, ?, 4]      [1, ?, 8] -> [1, ?, 4]      so n0 is passed on
    [?, 16777216, 8] -> [?, 16777214, 4]      [?, 3, 8] -> [?, 1, 4]      n1 - 2, given n1 >= 3
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import Node, Value, inference
from tf_dtensor_rewrite.graph.selection import select
from tf_dtensor_rewrite.graph.shapes import are_compatible, merge_shapes
from tf_dtensor_rewrite.grappler_like.sizes.facts import Facts, Guards
from tf_dtensor_rewrite.layouts import Shape
from tf_dtensor_rewrite.layouts.sizes import Size, evaluate, quotient

_LARGE = 1 << 24


def result_shapes(
    node: Node, operands: Sequence[Facts], static: Sequence[Shape | None], guards: Guards
) -> list[Shape | None]:
    """The results' static shapes, with a Size in place of None wherever one is found."""
    if node.op in _WRITTEN_OUT:
        is_ranked = all(facts.shape is not None for facts in operands)
        found = _WRITTEN_OUT[node.op](node, operands, guards) if is_ranked else None
        return [merge_shapes(static[0], found)]
    shapes = [shape and list(shape) for shape in static]
    sizes = [size for facts in operands for size in (*(facts.shape or ()), *(facts.entries or ()))]
    for size in dict.fromkeys(size for size in sizes if isinstance(size, Size)):
        if not any(None in (shape or ()) for shape in shapes):
            break
        for (result, dim), large in _probe(node, operands, size, _LARGE).items():
            shape, added = shapes[result], large - _LARGE
            if not shape or shape[dim] is not None or abs(added) > _LARGE // 4:
                continue
            least = max(1, 1 - added)
            is_linear = _probe(node, operands, size, least).get((result, dim)) == least + added
            if is_linear and guards.ordered(least if added < 0 else 0, size):
                shape[dim] = size + added
    return [None if shape is None else tuple(shape) for shape in shapes]


def check_on_example(node: Node, operands: Sequence[Facts], shapes: Sequence[Shape | None]) -> None:
    """Refuses shapes that are not TensorFlow's for the example.

    Some shape functions, such as MatrixDiagV3's, give wrong sizes when they lack one.
    """

    def example(size: Size) -> int | None:
        return evaluate(size, {}) if size.is_given else None

    for value, shape in zip(_inferred(node, operands, example), shapes):
        if not are_compatible(value.shape, Facts(shape).mapped(example).shape):
            raise UnsupportedError(f"The shape of {node.origin} cannot be had from unknown sizes.")


def _probe(
    node: Node, operands: Sequence[Facts], size: Size, number: int
) -> dict[tuple[int, int], int]:
    """The known size of each dimension of each result, if one size is this number."""
    outputs = _inferred(node, operands, lambda each: number if each == size else None)
    return {
        (result, dim): size
        for result, value in enumerate(outputs)
        for dim, size in enumerate(value.sizes)
        if size is not None
    }


def _inferred(
    node: Node, operands: Sequence[Facts], number_for: Callable[[Size], int | None]
) -> list[Value]:
    """The results for some numbers in place of the sizes, or none if the op refuses those."""
    inputs = [facts.mapped(number_for).as_operand(v) for facts, v in zip(operands, node.inputs)]
    try:
        return inference.infer(node.op, inputs, node.attrs)
    except ValueError:
        return []


def _reshape(node: Node, operands: Sequence[Facts], guards: Guards) -> Shape | None:
    before, wanted = operands[0].shape or (), operands[1].entries or ()
    shape = [size if guards.ordered(0, size) else None for size in wanted]
    others = [size for size in shape if size is not None]
    if len(others) == len(shape) - 1 and None not in before:
        shape[shape.index(None)] = quotient(math.prod(before), math.prod(others))
    return tuple(shape) if wanted else None


def _concat(node: Node, operands: Sequence[Facts], guards: Guards) -> Shape | None:
    *parts, last = operands
    shapes = [part.shape or () for part in parts]
    if not last.entries or not isinstance(last.entries[0], int) or len(set(map(len, shapes))) > 1:
        return None
    return tuple(
        _total(sizes) if dim == last.entries[0] % len(shapes[0]) else min(sizes, key=_vagueness)
        for dim, sizes in enumerate(zip(*shapes))
    )


def _vagueness(size: Any) -> int:
    """Of sizes that the kernel requires to be equal, the one with the least is the most useful."""
    return 3 if size is None else 0 if not isinstance(size, Size) else 1 if size.is_given else 2


def _total(sizes: Sequence[Any]) -> Any:
    return None if None in sizes else sum(sizes)


def _pad(node: Node, operands: Sequence[Facts], guards: Guards) -> Shape | None:
    shape = operands[0].shape or ()
    if not operands[1].entries or operands[1].shape != (len(shape), 2):
        return None
    return tuple(_total([size, *added]) for size, added in zip(shape, operands[1].array))


def _tile(node: Node, operands: Sequence[Facts], guards: Guards) -> Shape | None:
    pairs = zip(operands[0].shape or (), operands[1].entries or ())
    return tuple(None if None in pair else pair[0] * pair[1] for pair in pairs) or None


def _slice(node: Node, operands: Sequence[Facts], guards: Guards) -> Shape | None:
    shape, counts = operands[0].shape or (), operands[2].entries or ()
    starts = operands[1].entries or [None] * len(shape)

    def taken(size: Any, start: Any, count: Any) -> Any:
        if count == -1:
            return None if start is None else size - start
        return count if guards.ordered(0, count) else None

    return tuple(map(taken, shape, starts, counts)) or None


def _strided_slice(node: Node, operands: Sequence[Facts], guards: Guards) -> Shape | None:
    taken = select(node.op, list(map(Facts.as_operand, operands, node.inputs)), node.attrs)
    if taken is None:
        return None
    shape = operands[0].shape or ()
    sizes = list(merge_shapes(taken.sizes, shape) or ())
    for dim in taken.late.keys() - set(taken.dropped):
        entry, size = taken.entries[dim], shape[dim]
        begin, end, stride = (facts.array[entry] for facts in operands[1:])
        has_begin, has_end = (not node.attrs[m] >> entry & 1 for m in ("begin_mask", "end_mask"))
        start, stop = (
            _place(begin, size) if has_begin else 0,
            _place(end, size) if has_end else size,
        )
        if stride == -1 and not has_begin and not has_end:
            continue
        sizes[dim] = stop - start if stride == 1 and guards.ordered(0, start, stop, size) else None
    return tuple(1 if dim is None else sizes[dim] for dim in taken.result)


def _place(index: Any, size: Any) -> Any:
    return index + size if isinstance(index, int) and index < 0 else index


_WRITTEN_OUT: dict[str, Callable[[Node, Sequence[Facts], Guards], Shape | None]] = {
    "Reshape": _reshape,
    "ConcatV2": _concat,
    "Pad": _pad,
    "PadV2": _pad,
    "Tile": _tile,
    "Slice": _slice,
    "StridedSlice": _strided_slice,
}
