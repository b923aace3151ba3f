"""Partitions ordinary TensorFlow functions over a mesh of devices by rewriting their graphs."""

import importlib
from types import ModuleType

from tf_dtensor_rewrite import collectives, grappler_like
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import LayoutError, MemoryLimitError, MeshError, UnsupportedError
from tf_dtensor_rewrite.layouts import Layout, Mesh, configure_cpu_devices
from tf_dtensor_rewrite.report import Program
from tf_dtensor_rewrite.rules import Rule, register_rule
from tf_dtensor_rewrite.runtime.check import Mismatch, check
from tf_dtensor_rewrite.runtime.cluster.parts import from_local
from tf_dtensor_rewrite.runtime.dataset import distribute_dataset, distribute_datasets_from_function
from tf_dtensor_rewrite.runtime.function import Function, function
from tf_dtensor_rewrite.runtime.initialize import any_process, initialize
from tf_dtensor_rewrite.runtime.per_device import per_device
from tf_dtensor_rewrite.runtime.resharding import copy_to_mesh, relayout, shard
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec
from tf_dtensor_rewrite.runtime.variable import Variable
from tf_dtensor_rewrite.runtime.variable_scope import variable_scope
from tf_dtensor_rewrite.search import Hardware, Plan, auto_layouts, auto_plan

__all__ = [
    "Config",
    "Function",
    "Hardware",
    "Layout",
    "LayoutError",
    "MemoryLimitError",
    "Mesh",
    "MeshError",
    "Mismatch",
    "Plan",
    "Program",
    "Rule",
    "ShardedTensor",
    "TensorSpec",
    "UnsupportedError",
    "Variable",
    "any_process",
    "auto_layouts",
    "auto_plan",
    "check",
    "collectives",
    "configure_cpu_devices",
    "copy_to_mesh",
    "distribute_dataset",
    "distribute_datasets_from_function",
    "from_local",
    "function",
    "grappler_like",
    "initialize",
    "per_device",
    "register_rule",
    "relayout",
    "shard",
    "variable_scope",
]


def __getattr__(name: str) -> ModuleType:
    """Imports `dr.keras` when it is first used, since that hooks Keras."""
    if name == "keras":
        return importlib.import_module("tf_dtensor_rewrite.keras")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
