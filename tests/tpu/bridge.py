"""Takes a graph that holds a `strategy.run` through TensorFlow's TPU bridge, down to HLO."""

import dataclasses
import itertools
import json
import re
import types

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.graph import attrs
from tf_dtensor_rewrite.graph.exporter import export_functions
from tf_dtensor_rewrite.graph.kernels import is_tpu_build

HOST = "/job:localhost/replica:0/task:0"

_run_passes = tf.mlir.experimental.run_pass_pipeline
_serial = itertools.count()


@dataclasses.dataclass(frozen=True)
class Cluster:
    """What the bridge made of one `strategy.run`.

    Attributes:
        hlo: The module that each replica runs.
        operands: For each of its operands, the graph's parameter that feeds it on each replica.
        results: For each of the graph's results, the module's result and the replica.
        updates: For each of the module's results that is assigned, the variables among the
            graph's parameters.
    """

    hlo: str
    operands: list
    results: list
    updates: list


def clustered(graph):
    """The graph in MLIR, with each TPU computation outlined. The runtime would add the types."""
    *callees, main = export_functions(graph, f"bridged_{next(_serial)}_")
    for index, param in enumerate(graph.params):
        shapes = (tf.TensorShape(param.shape),)
        held = {"_handle_dtypes": (param.content,), "_handle_shapes": shapes}
        for name, value in (held if param.is_resource else {"_output_shapes": shapes}).items():
            main.arg_attr[index].attr[name].CopyFrom(attrs.encode(value))
    for function in (*callees, main):
        tf_private.add_function(function)
    text = tf.mlir.experimental.convert_function(types.SimpleNamespace(function_def=main), "")
    devices = ["CPU:0", "TPU_SYSTEM:0", *(f"TPU:{index}" for index in range(8))]
    listed = ", ".join(f'"{HOST}/device:{device}"' for device in devices)
    text = text.replace("module attributes {", f"module attributes {{tf.devices = [{listed}], ", 1)
    text = text.replace(f"@{main.signature.name}(", "@main(", 1)
    return _run_passes(text, "tf-replicated-clustering-bridge-v2")


def compile_cluster(graph):
    """Bridges a graph that is one `strategy.run`, and reads off how its module is wired."""
    text = clustered(graph)
    host = re.search(r"func @main\(.*?\n  }\n", text, re.DOTALL)[0]
    ((call, arguments, function),) = re.findall(
        r'(?:(%\d+)\S* = )?"tf_device.cluster_func"\((.*?)\) <{func = @(\w+)', host
    )
    same = dict(re.findall(r'(%\d+) = "tf.(?:Identity|ReadVariableOp)"\((\S+?)\)', host))

    def source(name):
        return source(same[name]) if name in same else name

    def port(name):
        return int(source(name).partition("#")[2] or 0)

    count = int(re.search(r"{n = (\d+)", host)[1])
    replicated = {
        name: [int(source(each).removeprefix("%arg")) for each in group.split(", ")]
        for group, name in re.findall(r"\[([^][]+)\] as (%arg\d+)", host)
    }
    returned = _names(re.search(r"tf_device.return(.*)", host)[1])
    assigned = re.findall(r'"tf.AssignVariableOp"\((\S+), (\S+)\)', host)
    assert all(source(value).startswith(call) for value in returned + [v for _, v in assigned])
    places = [divmod(port(name), count) for name in _names(re.search(r"\n    return(.*)", host)[1])]
    return Cluster(
        hlo=_to_hlo(text, function),
        operands=[replicated[source(name)] for name in _names(arguments)],
        results=[(port(returned[index]), replica) for index, replica in places],
        updates=[(port(value), replicated[handle]) for handle, value in assigned],
    )


def _names(text):
    return re.findall(r"%[\w#]+", text)


def _to_hlo(text, function):
    text = text.replace("func @main(", "func private @host(")
    text = re.sub(rf"@{function}\b", "@main", text.replace(f"private @{function}(", "@main("))
    text = _run_passes(text, "symbol-dce")
    text = re.sub(r'mhlo.sharding = "[^"]*"(, )?|tf.devices = \[[^]]*\], ', "", text)
    device = "XLA_TPU_JIT" if is_tpu_build() else "XLA_CPU_JIT"
    legalize = (
        f"xla-legalize-tf{{device-type={device} use-tf2xla-fallback=true prefer-tf2xla=true}}"
    )
    # The passes with which TensorFlow's own compilation of a cluster begins and ends.
    passes = [
        "tf-functional-control-flow-to-regions,inline,func.func(tf-drop-while-shape-invariant)",
        "func.func(canonicalize),sccp,tf-guarantee-all-funcs-one-use,tf-shape-inference",
        "sccp,func.func(canonicalize),tf-region-control-flow-to-functional",
        "tf-tensor-list-ops-decomposition,tf-shape-inference",
        "tf-functional-control-flow-to-regions,inline",
        f"{legalize},inline,func.func(canonicalize),symbol-dce",
    ]
    hlo = _run_passes(text, ",".join(passes))
    left = sorted(set(re.findall(r'"(tf\.\w+)"', hlo)))
    assert not left, f"The bridge left {left}."
    return re.sub(r'dense<"0x(\w+)"> : tensor<([\dx]+)xi1>', _spelled_out, hlo)


def _spelled_out(constant):
    """Older MLIR packs a large boolean constant eight items to a byte, which jaxlib cannot read."""
    data, shape = bytes.fromhex(constant[1]), list(map(int, constant[2].split("x")))
    items = np.frombuffer(data, np.uint8)
    if items.size < np.prod(shape):
        items = np.unpackbits(items, count=np.prod(shape), bitorder="little")
    nested = json.dumps(items.astype(bool).reshape(shape).tolist())
    return f"dense<{nested}> : tensor<{constant[2]}xi1>"
