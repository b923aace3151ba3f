"""The table of samples that `test_sweep.py` runs: one module for each family of rules."""

import dataclasses
import importlib
import inspect
import pkgutil
from collections.abc import Callable

import tensorflow as tf

from tests.oracle import grad

SAMPLES = {}


@dataclasses.dataclass(frozen=True)
class Sample:
    ops: tuple
    fn: Callable
    inputs: tuple
    tol: float


def sample(ops, fn, *inputs, tol=1e-4, name=""):
    """Adds a function that exercises the rules of these op types, parted by spaces.

    The sweep chooses the inputs' layouts. Give them sizes that 2, 3 and 4 do not all divide.
    """
    key = name or ops.split()[0]
    assert key not in SAMPLES, f"two samples are named {key}"
    SAMPLES[key] = Sample(tuple(ops.split()), fn, inputs, tol)


def sample_each(ops, *inputs, prepare=lambda *args: args, tol=1e-4, **attrs):
    """Adds one sample that calls each of the raw ops on the same operands."""

    def call_each(*args):
        return [raw(op, *prepare(*args), **attrs) for op in ops.split()]

    sample(ops, call_each, *inputs, tol=tol)


def raw(op, *operands, **attrs):
    """Calls one of `tf.raw_ops` with its operands by position."""
    call = getattr(tf.raw_ops, op)
    return call(**dict(zip(inspect.signature(call).parameters, operands)), **attrs)


def with_gradients(fn):
    return lambda *args: [fn(*args), grad(fn)(*args)]


def load():
    """The samples of every family."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return SAMPLES


def traced_ops(sample):
    """The op types in a sample's plain graph."""
    inputs = [each.plain() for each in sample.inputs]
    traced = tf.function(sample.fn, autograph=False).get_concrete_function(*inputs)
    graph = traced.graph.as_graph_def()
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    return {node.op for body in bodies for node in body}
