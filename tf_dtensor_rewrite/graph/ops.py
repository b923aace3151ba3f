"""What is known about an op from its type: its signature, and what effects it has."""

import enum
import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from google.protobuf import text_format

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.errors import UnsupportedError
from tf_dtensor_rewrite.graph import lookup_ops
from tf_dtensor_rewrite.graph.ir import BRANCHES, LOOPS, Node

EXCHANGE, BLOCK_INDEX, MAP_ROWS = "MeshExchange", "MeshBlockIndex", "MapRows"
RANDOM_BLOCK, MASKED_LOGITS = "RandomBlock", "MaskedLogits"
PER_DEVICE = "PerDevice"

# The ops of a per-device program that TensorFlow has no name for. Lowering replaces them.
_OWN_OPS = {
    **lookup_ops.SIGNATURES,
    EXCHANGE: """
        input_arg { name: "inputs" type_attr: "T" number_attr: "N" }
        output_arg { name: "output" type_attr: "T" }
        attr { name: "T" type: "type" } attr { name: "N" type: "int" }""",
    BLOCK_INDEX: 'output_arg { name: "index" type: DT_INT32 }',
    MAP_ROWS: """
        input_arg { name: "inputs" type_list_attr: "Tin" }
        output_arg { name: "outputs" type_list_attr: "Tout" }
        attr { name: "Tin" type: "list(type)" } attr { name: "Tout" type: "list(type)" }""",
    PER_DEVICE: """
        input_arg { name: "inputs" type_list_attr: "Tin" }
        output_arg { name: "output" type_attr: "T" } attr { name: "T" type: "type" }
        attr { name: "Tin" type: "list(type)" } attr { name: "marker" type: "string" }""",
    RANDOM_BLOCK: """
        input_arg { name: "inputs" type_list_attr: "Tin" }
        output_arg { name: "numbers" type_attr: "dtype" }
        attr { name: "Tin" type: "list(type)" } attr { name: "dtype" type: "type" }""",
    MASKED_LOGITS: """
        input_arg { name: "logits" type_attr: "T" } input_arg { name: "is_needed" type: DT_BOOL }
        output_arg { name: "output" type_attr: "T" } attr { name: "T" type: "type" }""",
}

READS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"})
"""Ops that look at a variable without changing it."""

VIEWS = frozenset({"Reshape", "ExpandDims", "Squeeze"})
"""Ops that give their first operand another shape, and move nothing."""

GATHERS = frozenset({"GatherV2", "ResourceGather"})
"""Ops that pick rows by index."""

PRODUCTS = frozenset({"MatMul", "BatchMatMulV2", "Einsum"})

MEETINGS = ("Collective", "Send", "Recv")
"""Prefixes of the ops that wait for a partner on another device."""

COMPILED = "_compiled"
"""Marks an op from a function with `jit_compile=True` that only XLA runs as the user meant it."""

RECOMPUTED = "_recomputed"
"""Marks an op that makes a value a second time, so that it need not be kept until then."""

KEEPS_ORDER = "_keeps_order"
"""Marks an unsorted TopKV2 whose results must come in the order that its kernel gives."""

STACKS_ROW = "_stacks_row"
"""Marks a TensorScatterUpdate that writes one row of a stack, where there are only zeros so far."""

ON_EACH_DEVICE = "_on_each_device"
"""Marks a loop or a branch without collectives, of which each device runs a copy by itself."""

# Marked stateless, though two runs may differ.
_UNREPEATABLE = frozenset({"PyFuncStateless", "FractionalAvgPool", "FractionalMaxPool"})
_DRAWS = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial")


class Effect(enum.IntEnum):
    """What running an op does besides making its outputs, from least to most."""

    NONE = 0
    DRAW = 1  # Gives other numbers each time, but can be dropped if nothing uses them.
    READ = 2  # Reads the resources among its operands.
    MEET = 3  # Communicates. It must run, but in no particular order.
    WRITE = 4  # May change the resources among its operands.
    WORLD = 5  # Prints, checks, calls Python: may do anything.


@functools.cache
def op_def(op: str) -> tf_private.OpDef:
    if op in _OWN_OPS:
        return text_format.Parse(_OWN_OPS[op], tf_private.OpDef(name=op))
    if (found := tf_private.registered_op(op)) is None:
        raise UnsupportedError(
            f"Unknown op type {op!r}. If it is a custom op, load its library first; otherwise the "
            "graph may come from a newer TensorFlow."
        )
    return found


def arg_dtypes(arg: Any, attrs: Mapping[str, Any]) -> list[tf.DType]:
    """The dtypes of the tensors in one argument of an op's signature."""
    if arg.type_list_attr:
        return list(attrs[arg.type_list_attr])
    dtype = attrs[arg.type_attr] if arg.type_attr else tf.as_dtype(arg.type)
    return [dtype] * (attrs[arg.number_attr] if arg.number_attr else 1)


def output_dtypes(op: str, attrs: Mapping[str, Any]) -> list[tf.DType]:
    return [dtype for arg in op_def(op).output_arg for dtype in arg_dtypes(arg, attrs)]


def is_stateless_random(op: str) -> bool:
    return op.startswith("Stateless") and op not in LOOPS | BRANCHES


def effect(node: Node) -> Effect:
    """The strongest effect of a node, or of any node in its regions."""
    if node.regions:
        effects = [effect(inner) for region in node.regions for inner in region.nodes]
        return max(effects, default=Effect.NONE)
    return _effect(node.op)


@functools.cache
def _effect(op: str) -> Effect:
    signature = op_def(op)
    if op in READS:
        return Effect.READ
    if not signature.is_stateful:
        return Effect.DRAW if op in _UNREPEATABLE else Effect.NONE
    if op.startswith(_DRAWS) and not op.endswith(("Dataset", "DatasetV2", "Queue", "QueueV2")):
        return Effect.DRAW
    if op.startswith(MEETINGS):
        return Effect.MEET
    if op.startswith(("Assign", "Resource", "Rng", "Stateful", "DisableCopyOnRead")):
        takes_resource = any(arg.type == tf.resource for arg in signature.input_arg)
        return Effect.WRITE if takes_resource else Effect.WORLD
    return Effect.WORLD
