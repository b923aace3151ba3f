"""Samples for the ops that treat each element apart, and for dense updates of variables."""

import inspect

import tensorflow as tf

from tests.oracle import T
from tests.rules.samples import raw, sample, sample_each, with_gradients

A, ROW = T((7, 5)), T((1, 5))
INTEGERS, FLAGS, COMPLEX = (T((7, 5), dtype=dtype) for dtype in ("int32", "bool", "complex64"))


def fractions(*args):
    return [tf.sigmoid(arg) for arg in args]


sample_each(
    """Abs Acos Asin Asinh Atan Atanh Ceil Cos Cosh Digamma Elu Erf Erfc Erfinv Exp
    Expm1 Floor Identity Inv IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p Ndtri Neg OnesLike
    Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square
    Tan Tanh ZerosLike""",
    A,
    prepare=fractions,
)
sample_each("Acosh", A, prepare=lambda a: [tf.cosh(a) + 1])
sample_each(
    """BesselI0 BesselI0e BesselI1 BesselI1e BesselJ0 BesselJ1 BesselK0 BesselK0e BesselK1 BesselK1e
    BesselY0 BesselY1 Dawsn Expint FresnelCos FresnelSin Spence""",
    A,
    prepare=fractions,
)
sample_each("CheckNumerics CheckNumericsV2", A, prepare=lambda a: [1 / a], message="padding")
sample_each("Bucketize", A, boundaries=[-1.0, 0.0, 0.5])
sample_each("Angle ComplexAbs Conj Imag Real", COMPLEX)
sample_each("Invert PopulationCount", INTEGERS)
sample_each("LogicalNot", FLAGS)
sample("Cast", lambda a: tf.cast(a * 4, tf.int16), A)
sample("Bitcast", lambda a: tf.bitcast(tf.bitcast(a, tf.uint8), tf.int32), A)

sample_each(
    """Add AddV2 Atan2 Complex Div DivNoNan Equal Greater GreaterEqual Igamma IgammaGradA Igammac
    Less LessEqual Maximum Minimum Mul MulNoNan NextAfter NotEqual Pow RandomGammaGrad RealDiv
    SquaredDifference Sub Xdivy Xlog1py Xlogy""",
    A,
    ROW,
    prepare=fractions,
)
sample_each(
    """ApproximateEqual EluGrad InvGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad
    SeluGrad SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad TanhGrad""",
    A,
    A,
)
sample_each("Polygamma Zeta", A, A, prepare=lambda a, b: [tf.round(a * a) + 2, tf.exp(b) + 1])
sample_each(
    "BitwiseAnd BitwiseOr BitwiseXor FloorDiv FloorMod LeftShift Mod RightShift TruncateDiv "
    "TruncateMod",
    INTEGERS,
    T((7, 5), dtype="int32", value=[1, 2, 3, 4, 5]),
)
sample_each("LogicalAnd LogicalOr", FLAGS, T((5,), dtype="bool"))

sample_each("Betainc", A, A, A, prepare=fractions)
sample_each("ClipByValue", A, A, prepare=lambda a, b: [a, b, b + 1])
sample_each("Select", T((7,), dtype="bool"), A, A)
sample_each("SelectV2", T((5,), dtype="bool"), A, T((7, 1)))
sample_each("BiasAddV1", A, T((5,)))
sample("AddN", lambda *terms: tf.add_n(terms), A, A, A)
sample("BiasAdd BiasAddGrad", with_gradients(tf.nn.bias_add), T((3, 7, 5)), T((5,)))
sample(
    "BiasAdd",
    with_gradients(lambda x, bias: tf.nn.bias_add(x, bias, "NCHW")),
    T((3, 5, 2, 3)),
    T((5,)),
    name="BiasAddChannelsFirst",
)

VARIABLE = T((7, 5), "x-", value=0.5, variable=True)


def assignments(v, a):
    v.assign(a).assign_add(a * a).assign_sub(a + 1)
    raw("DisableCopyOnRead", v.handle)
    return v.read_value(), raw("VarIsInitializedOp", v.handle)


sample(
    "ReadVariableOp AssignVariableOp AssignAddVariableOp AssignSubVariableOp DisableCopyOnRead "
    "VarIsInitializedOp",
    assignments,
    T((7, 5), variable=True),
    A,
)

OPTIMIZERS = [
    f"ResourceApply{name}"
    for name in """AdaMax Adadelta Adagrad AdagradDA AdagradV2 Adam AdamWithAmsgrad AddSign
    CenteredRMSProp Ftrl FtrlV2 GradientDescent KerasMomentum Momentum PowerSign ProximalAdagrad
    ProximalGradientDescent RMSProp""".split()
]
SLOTS = """var m v vhat accum accum_update gradient_accumulator gradient_squared_accumulator mg ms
    mom linear""".split()


def optimizer_steps(gradient, *variables):
    """Each step starts from the same slots, and reports the weights that it arrives at."""
    weights = []
    given = {"grad": gradient, "delta": gradient, "global_step": 3, "lr_power": -0.5}
    for op in OPTIMIZERS:
        parameters = inspect.signature(getattr(tf.raw_ops, op)).parameters.values()
        names = [each.name for each in parameters if each.default is each.empty]
        handles = (variable.assign(tf.sigmoid(gradient)).handle for variable in variables)
        raw(op, *(next(handles) if name in SLOTS else given.get(name, 0.25) for name in names))
        weights.append(variables[0].read_value())
    return weights


sample(" ".join(OPTIMIZERS), optimizer_steps, A, *[VARIABLE] * 4)
