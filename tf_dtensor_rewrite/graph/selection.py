"""Reads what a slice specification takes from each dimension, masks and all.

TensorFlow gives up on a dimension, or on the whole shape, when any bound is known only at run
time. Here each dimension stands alone, so `x[1:, i]` has a known size and can stay sharded.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tf_dtensor_rewrite.graph.ir import Value
from tf_dtensor_rewrite.layouts import Shape

SLICES = frozenset({"Slice", "StridedSlice"})
UPDATES = frozenset({"TensorStridedSliceUpdate", "ResourceStridedSliceAssign"})
GRADIENT = "StridedSliceGrad"


@dataclasses.dataclass(frozen=True)
class Selection:
    """A slice of a tensor. Dimensions that are in neither `cuts` nor `late` are taken whole.

    Attributes:
        shape: That of the whole tensor.
        cuts: The indices taken from a dimension, where they are known now.
        late: Dimensions whose indices are known only at run time, with how many they are, or None.
        entries: The place in the specification of each dimension that it names.
        order: The tensor's dimensions, with a None wherever a new axis comes between them.
        dropped: Those from which a single index is taken, and which the slice then lacks.
    """

    shape: Shape
    cuts: Mapping[int, range]
    late: Mapping[int, int | None]
    entries: Mapping[int, int]
    order: Sequence[int | None]
    dropped: Sequence[int] = ()

    @property
    def result(self) -> list[int | None]:
        """For each dimension of the slice, the tensor's that it comes from; None for a new axis."""
        return [dim for dim in self.order if dim not in self.dropped]

    @property
    def added(self) -> list[int]:
        """The new axes, as dimensions of the slice."""
        return [place for place, dim in enumerate(self.result) if dim is None]

    @property
    def sizes(self) -> Shape:
        """How many items are taken from each dimension of the tensor."""
        taken = {dim: len(indices) for dim, indices in self.cuts.items()} | dict(self.late)
        return tuple(taken.get(dim, size) for dim, size in enumerate(self.shape))

    @property
    def result_shape(self) -> Shape:
        return tuple(1 if dim is None else self.sizes[dim] for dim in self.result)


def known_entries(vector: Value) -> list[int | None] | None:
    """The entries of a vector, None for those that are not known yet. None if its length is not."""
    if vector.rank != 1 or not vector.is_static:
        return None
    if vector.const is not None:
        return list(vector.tolist())
    return list(vector.partial or [None] * vector.size)


def select(op: str, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> Selection | None:
    """What a slice, its gradient or an update takes. None if too little is known.

    An index out of range counts as `late`: the kernel raises if and when it runs.

    Raises:
        ValueError: If the specification could fit no tensor of this rank.
    """
    shape: Any = known_entries(inputs[0]) if op == GRADIENT else inputs[0].shape
    bounds: list[Any] = [known_entries(vector) for vector in inputs[1:4]]
    if shape is None or None in bounds:
        return None
    if len(set(map(len, bounds))) > 1:
        raise ValueError(f"its bounds have different lengths, {[len(each) for each in bounds]}")
    if op == "Slice":
        return _select_box(tuple(shape), *bounds)
    return _select_strided(tuple(shape), list(zip(*bounds)), attrs)


def growth(paddings: Value) -> list[int] | None:
    """How much a Pad adds to each dimension, if its paddings are those of a Slice's gradient.

    They are `begin` before and `growth - begin` after, whatever `begin` turns out to be.
    """

    def operands(value: Value, op: str) -> Sequence[Value]:
        return value.node.inputs if value.node and value.node.op == op else ()

    match operands(paddings, "ConcatV2"):
        case [before, after, axis] if axis.tolist() == 1:
            match operands(before, "Reshape"), operands(after, "Reshape"):
                case [begin, _], [rest, _]:
                    match operands(rest, "Sub"):
                        case [total, taken] if taken is begin and total.shape == begin.shape:
                            return total.tolist() if total.rank == 1 else None
    return None


def sliced_shape(op: str, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> Shape | None:
    """The shape of a slice, or of a Slice's gradient, as far as it is known."""
    if op in SLICES:
        taken = select(op, inputs, attrs)
        return taken.result_shape if taken else None
    if op == "Pad" and (added := growth(inputs[1])) and len(added) == inputs[0].rank:
        return tuple(None if n is None else n + more for n, more in zip(inputs[0].sizes, added))
    return None


def _select_box(shape: Shape, begin: list[Any], sizes: list[Any]) -> Selection:
    if len(begin) != len(shape):
        raise ValueError(f"it has {len(begin)} entries for a tensor of rank {len(shape)}")
    cuts, late = {}, {}
    for dim, (size, start, count) in enumerate(zip(shape, begin, sizes)):
        if start == 0 and count is not None and count in (-1, size):
            continue
        if count == -1:
            count = None if size is None or start is None else size - start
        if None not in (size, start, count) and 0 <= start <= start + count <= size:
            cuts[dim] = range(start, start + count)
        else:
            late[dim] = None if count is None or count < 0 else count
    dims = range(len(shape))
    return Selection(shape, cuts, late, {dim: dim for dim in dims}, tuple(dims))


def _select_strided(
    shape: Shape, bounds: list[tuple[Any, ...]], attrs: Mapping[str, Any]
) -> Selection:
    def marked(mask: str) -> set[int]:
        return {entry for entry in range(len(bounds)) if attrs[f"{mask}_mask"] >> entry & 1}

    if attrs["ellipsis_mask"].bit_count() > 1:
        raise ValueError("it has more than one ellipsis")
    ellipsis = marked("ellipsis")
    new = marked("new_axis") - ellipsis
    if (named := len(bounds) - len(ellipsis | new)) > len(shape):
        raise ValueError(f"it indexes {named} dimensions of a tensor of rank {len(shape)}")

    cuts: dict[int, range] = {}
    late: dict[int, int | None] = {}
    entries: dict[int, int] = {}
    order: list[int | None] = []
    dropped = []
    dims = iter(range(len(shape)))
    for entry, (begin, end, stride) in enumerate(bounds):
        if entry in ellipsis | new:
            order += [None] if entry in new else [next(dims) for _ in shape[named:]]
            continue
        entries[dim := next(dims)] = entry
        size = shape[dim]
        order.append(dim)
        if entry in marked("shrink_axis"):
            dropped.append(dim)
            if None not in (size, begin, stride) and stride > 0 and -size <= begin < size:
                cuts[dim] = range(begin % size, begin % size + 1)
            else:
                late[dim] = 1
            continue
        ends = {"begin": begin, "end": end}
        given = {name: bound for name, bound in ends.items() if entry not in marked(name)}
        if stride == 1 and given in ({}, {"begin": 0}):
            continue
        if size is None or not stride or None in given.values():
            late[dim] = None
        elif (taken := range(size)[given.get("begin") : given.get("end") : stride]) != range(size):
            cuts[dim] = taken
    return Selection(shape, cuts, late, entries, (*order, *dims), dropped)
