"""A partitioned function sees every change to its arguments that tf.function sees."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr


class ScaleType(tf.types.experimental.TraceType):
    def __init__(self, power):
        self.power = power

    def is_subtype_of(self, other):
        return self == other

    def most_specific_common_supertype(self, others):
        return self if all(self == other for other in others) else None

    def placeholder_value(self, context):
        return Scale(self.power, tf.TensorSpec([]).placeholder_value(context))

    def to_tensors(self, value):
        return [value.base]

    def from_tensors(self, tensors):
        return Scale(self.power, next(tensors))

    def flatten(self):
        return [tf.TensorSpec([])]

    def cast(self, value, context):
        return value

    def __eq__(self, other):
        return isinstance(other, ScaleType) and self.power == other.power

    def __hash__(self):
        return hash(self.power)


@dataclasses.dataclass
class Scale:
    power: int
    base: tf.Tensor

    def __tf_tracing_type__(self, context):
        return ScaleType(self.power)

    def __tf_flatten__(self):
        return self.power, (self.base,)

    @classmethod
    def __tf_unflatten__(cls, power, tensors):
        return cls(power, *tensors)


class Masked:
    def __init__(self, sign, values):
        self.sign, self.values = sign, values

    def __tf_flatten__(self):
        return self.sign, (self.values,)

    @classmethod
    def __tf_unflatten__(cls, sign, tensors):
        return cls(sign, *tensors)

    def __repr__(self):
        return "Masked"


class Series:
    def __init__(self):
        self.data = np.ones(2, np.float32)

    def __array__(self, dtype=None, copy=None):
        return self.data


def own_trace_type(wrap):
    scale, fn = Scale(1, tf.constant(2.0)), wrap(lambda s: s.base**s.power)
    yield fn(scale)
    scale.power = 2
    yield fn(scale)
    scale.base = tf.constant(3.0)
    yield fn(scale)


def metadata_of_a_nest(wrap):
    fn = wrap(lambda m: m.sign * m.values)
    return [fn(Masked(sign, tf.constant(2.0))) for sign in (1.0, -1.0)]


def mutable_defaults(wrap):
    rates, table = {"lr": 1.0}, np.ones(2, np.float32)
    fn = wrap(lambda x, rates=rates, /, *, table=table: x * rates["lr"] * tf.reduce_sum(table))
    yield fn(1.0)
    rates["lr"] = 2.0
    yield fn(1.0)
    table[0] = 5
    yield fn(1.0)
    yield fn(1.0, {"lr": 3.0})


def array_like(wrap):
    series, fn = Series(), wrap(lambda s: tf.reduce_sum(s))
    yield fn(series)
    series.data = np.arange(3, dtype=np.float32)
    yield fn(series)


def strategy_scope(wrap):
    fn = wrap(lambda: tf.constant(float(tf.distribute.has_strategy())))
    yield fn()
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        inside = fn()
    yield inside


def keyword_under_a_signature(wrap):
    fn = tf.function(lambda x: x + 1, [tf.TensorSpec([])])
    yield (fn if wrap is tf.function else wrap(fn))(x=np.array(2.0))


@pytest.mark.parametrize(
    "calls",
    [
        own_trace_type,
        metadata_of_a_nest,
        mutable_defaults,
        array_like,
        strategy_scope,
        keyword_under_a_signature,
    ],
)
def test_it_gives_what_tf_function_gives(calls):
    want = [float(result) for result in calls(tf.function)]
    assert len(set(want)) == len(want)
    assert [float(result) for result in calls(dr.function(mesh=dr.Mesh({"x": 2})))] == want
