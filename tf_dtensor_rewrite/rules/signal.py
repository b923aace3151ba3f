"""Fourier transforms. A one-dimensional transform needs its dimension whole, and the others divide.

A transform of several dimensions is one of each in turn. So if one of them is sharded, the others
go first, and an all-to-all then moves the axes to a dimension that is done:

    FFT3D(x: [d, -, -])  ->  y = FFT2D(x); y = AllToAll(y) to [-, d, -]; FFT of y along dimension 0
"""

from tf_dtensor_rewrite.collectives.block import cut
from tf_dtensor_rewrite.graph import Builder, Node, Value
from tf_dtensor_rewrite.rules.notation import letters
from tf_dtensor_rewrite.rules.rule import Rule, register_rule, rule
from tf_dtensor_rewrite.rules.shapes import swap_dims

register_rule("FFT IFFT RFFT IRFFT", "..._->..._")


@rule("FFT2D IFFT2D RFFT2D IRFFT2D FFT3D IFFT3D RFFT3D IRFFT3D")
def several_dimensions(node: Node) -> Rule:
    count = _count(node)
    transformed = letters(count)
    mapping = f"...{transformed}->...{transformed}"
    if not _has_known_lengths(node):
        return Rule(mapping, whole=transformed)
    return Rule(mapping, awkward=transformed, decompose=_one_by_one)


def _count(node: Node) -> int:
    """How many dimensions the op transforms: the 2 of FFT2D."""
    return int(node.op[-2])


def _has_known_lengths(node: Node) -> bool:
    """Whether the sizes are known, and the kernel would have no cause to refuse them."""
    given = node.inputs[0].sizes[-_count(node) :]
    made = node.output.sizes[-_count(node) :]
    if not all(given + made) or any(value.const is None for value in node.inputs[1:]):
        return False
    return all(size >= length for size, length in zip(given[:-1], made))


def _one_by_one(b: Builder, node: Node, x: Value, *lengths: Value) -> Value:
    """The last dimension of a real transform is special: first forwards, and last backwards."""
    kind, last = node.op[:-2], x.rank - 1
    dims = list(range(x.rank - _count(node), x.rank))
    is_sharded = [bool(x.layout and x.layout.dims[dim]) for dim in range(x.rank)]
    x = cut(b, x, {dim: range(node.output.sizes[dim]) for dim in dims[:-1]})
    length = [each.tolist()[-1] for each in lengths]
    if kind == "RFFT":
        x, dims = b.RFFT(x, length, Tcomplex=node.output.dtype), dims[:-1]
    elif kind == "IRFFT":
        dims = dims[:-1]
    elif not any(is_sharded[-2:]):
        x, dims = b.op(f"{kind}2D", x), dims[:-2]
    for dim in sorted(dims, key=is_sharded.__getitem__):
        x = swap_dims(b, b.op(kind.replace("R", ""), swap_dims(b, x, dim, last)), dim, last)
    return b.IRFFT(x, length, Treal=node.output.dtype) if kind == "IRFFT" else x
