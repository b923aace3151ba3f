"""The product of a sparse matrix and a dense one.

The sparse matrix is a list of entries, so its rows and columns are factors of no operand. Any of
the four may be sharded: the entries `z`, the rows `m`, the contracted dimension `k` and the dense
matrix's columns `n`. With `k` sharded, as in a lookup in a large table, each device multiplies the
entries that fall in its part of the table, and the results are added.
"""

import functools

import tensorflow as tf

from tf_dtensor_rewrite.collectives.block import Block, mask_padding
from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.rules.indexing import local_indices
from tf_dtensor_rewrite.rules.rule import Rule, rule
from tf_dtensor_rewrite.rules.site import Site


@rule("SparseTensorDenseMatMul")
def sparse_product(node: Node) -> Rule:
    dense = "nk" if node.attrs["adjoint_b"] else "kn"
    whole = "zmk" if 0 in node.inputs[3].sizes else ""
    return Rule(f"z_,z,*,{dense}->mn", whole=whole, lower=_multiply_own_entries)


def _multiply_own_entries(site: Site) -> list[Value] | Value:
    """Entries that are not this device's go to one more row of the result, which is cut off.

    Setting them to zero would not do, since zero times an infinite item of the table is NaN.
    """
    if not any(factor in site.axes for factor in "zmk"):
        return site.apply()
    b, attrs = site.b, site.node.attrs
    order = "km" if attrs["adjoint_a"] else "mk"  # Of an entry's indices, and of the shape.
    places = dict(zip(order, b.Unpack(site.masked(0, 0), num=2, axis=1)))
    sizes = dict(zip(order, b.Unpack(site.inputs[2], num=2)))
    _, layout, shape = site.blocks[1]
    tests = [mask_padding(b, Block(b.Fill(b.shape(places["m"]), True), layout, shape), False)]
    if "m" in site.axes:
        places["m"], is_own = local_indices(site, places["m"], "m", check=True)
        sizes["m"] = b.const(site.local_shape()[0], tf.int64)
        tests.append(is_own)
    else:  # An entry just past the last row must still be out of range.
        places["m"] = b.SelectV2(b.Equal(places["m"], sizes["m"]), -1, places["m"])
    if "k" in site.axes:
        places["k"], is_own = local_indices(site, places["k"], "k", check=True)
        local = site.inputs[3].sizes[1 if attrs["adjoint_b"] else 0]
        # The kernel still finds out if the sparse matrix does not fit the dense one.
        sizes["k"] = b.Sub(sizes["k"], site.factors.sizes["k"] - local)
        tests.append(is_own)

    is_own, rows = functools.reduce(b.LogicalAnd, tests), sizes["m"]
    places = {"m": b.SelectV2(is_own, places["m"], rows), "k": b.SelectV2(is_own, places["k"], 0)}
    sizes["m"] = b.AddV2(rows, 1)
    indices = b.Pack([places[factor] for factor in order], axis=1)
    matrix_shape = b.Pack([sizes[factor] for factor in order])
    (product,) = site.apply({0: indices, 2: matrix_shape}, Tindices=indices.dtype)
    return b.Slice(product, [0, 0], b.Pack([rows, -1]))
