"""The back end for TPUs: XLA's cross-replica ops, in one program that every replica runs.

A replica's id is its position in the mesh. TensorFlow has ops for some of the collectives, on some
dtypes; the others are one line of StableHLO in an XlaCallModule. `CollectiveReduceV2` is no option,
because XLA ignores its groups.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.collectives import abstract
from tf_dtensor_rewrite.collectives.backend import Group, PerDevice
from tf_dtensor_rewrite.collectives.local import LocalBackend
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, attrs

_NATIVELY_REDUCED = (tf.float16, tf.bfloat16, tf.float32, tf.int32, tf.uint32)
_REDUCERS = {"Add": "add", "Mul": "multiply", "Max": "maximum", "Min": "minimum"}
_REDUCERS |= {"Any": "or", "All": "and"}
_ELEMENTS = {tf.bool: "i1", tf.bfloat16: "bf16"}
_ELEMENTS |= {tf.complex64: "complex<f32>", tf.complex128: "complex<f64>"}


class XlaBackend:
    """Lowers the collectives that stay on a TPU's host, where they are plain graph edges.

    Those that the cores run are gone by then: `collective` lowers them inside each computation.
    """

    def __init__(self, *, shares_replicas: bool) -> None:
        self.shares_replicas = shares_replicas
        self._edges = LocalBackend()

    def query_devices(self, program: Graph) -> None:
        """Graph edges are the same in every process."""

    def all_reduce(self, b: Builder, group: Group, reduction: str) -> PerDevice:
        return self._edges.all_reduce(b, group, reduction)

    def all_gather(self, b: Builder, group: Group, join: int) -> PerDevice:
        return self._edges.all_gather(b, group, join)

    def reduce_scatter(self, b: Builder, group: Group, split: int) -> PerDevice:
        return self._edges.reduce_scatter(b, group, split)

    def all_to_all(self, b: Builder, group: Group, join: int, split: int) -> PerDevice:
        return self._edges.all_to_all(b, group, join, split)

    def move(
        self, b: Builder, value: Value, sender: str, receiver: str, between_meshes: bool
    ) -> Value:
        return value  # TensorFlow's runtime carries an edge to a core, and between a pod's hosts.

    def prepare(self) -> None:
        """Graph edges need nothing before their first use."""


def lookup(b: Builder, table: Sequence[Any] | np.ndarray) -> Value:
    """The running replica's row of a table of integers."""
    rows = np.asarray(table, np.int32)
    if (rows == rows[0]).all():
        return b.const(rows[0])
    return b.GatherV2(rows, b.XlaReplicaId(), 0)


def dynamic_slice(b: Builder, value: Value, starts: np.ndarray, shape: Sequence[int]) -> Value:
    """A part of one shape, which each replica takes from its own row of `starts`."""
    if value.shape == tuple(shape):
        return value
    part = b.XlaDynamicSlice(value, lookup(b, starts), list(shape))
    part.shape = tuple(shape)
    return part


def collective(b: Builder, node: Node) -> Value:
    """Lowers an abstract collective, or an all-scatter."""
    assert node.mesh is not None
    value, result, axes = node.inputs[0], node.output, tuple(node.attrs["_axes"])
    join, split, groups = node.attrs.get("_join"), node.attrs.get("_split"), node.mesh.groups(axes)
    if not value.size:
        return b.Reshape(value, list(result.sizes))
    if node.op == abstract.ALL_SCATTER:
        starts = np.zeros((node.mesh.size, value.rank), np.int32)
        starts[:, split] = node.mesh.index(axes) * result.sizes[node.attrs["_split"]]
        return dynamic_slice(b, value, starts, result.sizes)
    if node.op == abstract.ALL_GATHER:
        return _stablehlo(
            b, "all_gather", value, result, replica_groups=groups, all_gather_dim=join
        )
    if node.op == abstract.ALL_TO_ALL:
        dims = {"split_dimension": split, "concat_dimension": join, "split_count": groups.shape[1]}
        return _stablehlo(b, "all_to_all", value, result, replica_groups=groups, **dims)
    return _reduce(b, value, result, groups, node.attrs["reduce_op"], split)


def permute(b: Builder, value: Value, pairs: Sequence[tuple[int, int]]) -> Value:
    """Sends a value along (sender, receiver) pairs. A replica that receives nothing gets zeros."""
    return _stablehlo(b, "collective_permute", value, value, source_target_pairs=np.array(pairs))


def barrier(b: Builder, value: Value, awaited: Value) -> Value:
    """The same value, which XLA will not use before it has computed the awaited one.

    TensorFlow has an op for this, but its TPU bridge leaves that op unlowered.
    """
    types = f"({_type(value)}, {_type(awaited)})"
    line = f'%y, %unused = "stablehlo.optimization_barrier"(%x0, %x1) : {types} -> {types}'
    return _call_module(b, "optimization_barrier", [value, awaited], value, line)


def _reduce(
    b: Builder, value: Value, result: Value, groups: np.ndarray, reduction: str, split: int | None
) -> Value:
    """An all-reduce, or with a dimension to split a reduce-scatter."""
    if value.dtype in _NATIVELY_REDUCED:
        given = {"T": value.dtype, "reduce_op": reduction}
        op, inputs = "XlaReduceScatter", [value, b.const(groups)]
        if split is None:
            op, given["mode"] = "XlaAllReduce", "CrossReplica"
        else:
            inputs.append(b.const(split))
        return b.add(op, inputs, given, [result.like()]).output
    scalar = _type(Value(value.dtype, ()))
    body = f"""({{
      ^bb0(%a: {scalar}, %b: {scalar}):
        %c = stablehlo.{_REDUCERS[reduction]} %a, %b : {scalar}
        stablehlo.return %c : {scalar}
    }})"""
    if split is None:
        return _stablehlo(b, "all_reduce", value, result, body, replica_groups=groups)
    settings = {"replica_groups": groups, "scatter_dimension": split}
    return _stablehlo(b, "reduce_scatter", value, result, body, **settings)


def _stablehlo(
    b: Builder, op: str, value: Value, like: Value, body: str = "", **given: Any
) -> Value:
    """Calls a module that holds one StableHLO op."""
    settings = ", ".join(f"{name} = {_attribute(setting)}" for name, setting in given.items())
    types = f"({_type(value)}) -> {_type(like)}"
    line = f'%y = "stablehlo.{op}"(%x0) {body} {{{settings}}} : {types}'
    return _call_module(b, op, [value], like, line)


def _call_module(b: Builder, name: str, operands: Sequence[Value], like: Value, line: str) -> Value:
    """Calls a module whose one line makes `%y` from the operands `%x0`, `%x1` and so on."""
    params = ", ".join(f"%x{index}: {_type(value)}" for index, value in enumerate(operands))
    module = f"""module @{name} {{
      func.func public @main({params}) -> {_type(like)} {{
        {line}
        return %y : {_type(like)}
      }}
    }}"""
    call = attrs.defaults("XlaCallModule") | {
        "module": module,
        "version": 9,
        "platforms": ("TPU",),
        "disabled_checks": ("platform",),  # The module suits any of XLA's platforms.
        "Tin": tuple(value.dtype for value in operands),
        "Tout": (like.dtype,),
        "Sout": (tf.TensorShape(like.shape),),
    }
    return b.add("XlaCallModule", operands, call, [like.like()]).output


def _attribute(setting: int | np.ndarray) -> str:
    if isinstance(setting, np.ndarray):
        return f"dense<{setting.tolist()}> : {_type(Value(tf.int64, setting.shape))}"
    return f"{setting} : i64"


def _type(value: Value) -> str:
    """A value's type in StableHLO's notation, such as `tensor<8x4xf32>`."""
    dtype = value.dtype
    kind = "f" if dtype.is_floating else "ui" if dtype.is_unsigned else "i"
    element = _ELEMENTS.get(dtype, f"{kind}{8 * dtype.size}")
    return f"tensor<{''.join(f'{size}x' for size in value.sizes)}{element}>"
