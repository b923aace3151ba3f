"""Says which factors of a rule may be sharded although their size varies from call to call.

An op that simply runs on its blocks needs no static size. A rule that builds ops of its own may,
so its factors that vary stay whole unless the op is listed here. The sweep of the rules checks
every op with sizes that vary.
"""

import dataclasses

from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.layouts import Shape
from tf_dtensor_rewrite.layouts.sizes import Size, granules
from tf_dtensor_rewrite.rules.notation import Factors

_ANY_FACTOR = frozenset(
    """Shape Size Reshape Squeeze EnsureShape Mean Sum EuclideanNorm Softmax LogSoftmax
    SoftmaxCrossEntropyWithLogits RandomUniform RandomUniformInt RandomStandardNormal
    TruncatedNormal FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 FusedBatchNormGrad
    FusedBatchNormGradV2 FusedBatchNormGradV3 LookupTableFindV2 _CheckIds""".split()
)

_OPERAND_FACTORS = frozenset(
    """UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin PoolRows
    Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter""".split()
)
"""Of these ops, a factor that some operand has, even if it is reduced."""

_CARRIED_FACTORS = frozenset(
    """Concat ConcatV2 Split SplitV Reverse ReverseV2 Roll Pad PadV2 MirrorPad Tile Slice
    StridedSlice StridedSliceGrad TensorStridedSliceUpdate Gather GatherV2 ResourceGather GatherNd
    OneHot ArgMax ArgMin TopKV2 InTopKV2 Cumsum Cumprod MatrixBandPart Multinomial
    SparseSoftmaxCrossEntropyWithLogits Conv2D Conv3D DepthwiseConv2dNative Conv2DBackpropInput
    Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput AvgPool AvgPool3D MaxPool MaxPool3D
    AvgPoolGrad AvgPool3DGrad MaxPoolGrad MaxPool3DGrad""".split()
)
"""Of these ops, a factor that goes from an operand to every result, as a batch does."""


def shape_to_bind(node: Node, value: Value) -> Shape | None:
    """A value's shape with the sizes that the program is told, and None for other unknown ones."""
    if value.symbolic is None:
        return value.shape
    dims = [None if isinstance(size, Size) and not size.is_given else size for size in value.dims]
    # Only a reshape has one factor in dimensions of different sizes.
    return tuple(map(granules, dims) if node.op == "Reshape" else dims)


def restricted(factors: Factors, op: str, has_lowering: bool, awkward: str) -> Factors:
    """The factors without those that vary, and that the op's rule needs a static size for."""
    given = set("".join(dim for term in factors.operands for dim in term))
    if op in _ANY_FACTOR:
        return factors
    if not has_lowering:
        allowed = set(factors.varying)
    elif op in _OPERAND_FACTORS:
        allowed = given
    else:
        allowed = given - set("".join(factors.reduced)) if op in _CARRIED_FACTORS else set()
    whole = factors.varying.keys() - (allowed - set(awkward))
    return dataclasses.replace(
        factors,
        sizes={factor: size for factor, size in factors.sizes.items() if factor not in whole},
        varying={factor: size for factor, size in factors.varying.items() if factor not in whole},
    )
