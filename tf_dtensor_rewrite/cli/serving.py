"""What a session needs in order to load a converted SavedModel, as TF Serving does.

A default session has one CPU device, and a model on a mesh of CPUs needs more. Only the session's
config can give it those, so the model comes with one. It is a ConfigProto in text form, which is
what the server's flag --tensorflow_session_config_file takes.
"""

import shlex
from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from google.protobuf import text_format

from tf_dtensor_rewrite.cli.location import Location

SESSION_CONFIG = "mesh_session_config.pbtxt"


def session_config(cpus: int) -> tf.compat.v1.ConfigProto:
    """With soft placement, as `tf.saved_model.load` has: an op with no GPU kernel uses the host."""
    return tf.compat.v1.ConfigProto(device_count={"CPU": cpus}, allow_soft_placement=True)


def count_cpus(devices: Iterable[str]) -> int:
    """How many CPU devices a process needs in order to have those among these."""
    specs = map(tf.DeviceSpec.from_string, set(devices))
    return 1 + max((s.device_index or 0 for s in specs if s.device_type == "CPU"), default=0)


def prepare_for_sessions(graph_def: Any, model: Location) -> None:
    """Writes the config into the model's directory, and makes its graph ask for that by name.

    A session that lacks a device names the first op that it cannot place. So the graph gets a first
    op that does nothing, and whose name says what to do.
    """
    bodies = (graph_def.node, *(function.node_def for function in graph_def.library.function))
    cpus = count_cpus(node.device for nodes in bodies for node in nodes)
    (model / SESSION_CONFIG).write_text(text_format.MessageToString(session_config(cpus)))
    if cpus > 1:
        name = f"THIS_MODEL_NEEDS_{cpus}_CPU_DEVICES/create_the_session_with_its/{SESSION_CONFIG}"
        notice = tf.compat.v1.NodeDef(name=name, op="NoOp", device=f"/device:CPU:{cpus - 1}")
        graph_def.node.insert(0, notice)


def instructions(model: Location) -> str:
    """How to serve the model. The server takes an absolute path, which holds numbered versions."""
    model = model.absolute()
    if model.name.isascii() and model.name.isdecimal():
        name, base, first = model.parent.name, model.parent, "Serve it with:"
    else:
        name, base = model.name, model.parent / f"{model.name}-versions"
        first = (
            f"TF Serving reads numbered versions. Link or copy the model to {base / '1'}, and "
            "serve it with:"
        )
    flags = {
        "rest_api_port": 8501,
        "model_name": name or "default",
        "model_base_path": base,
        "tensorflow_session_config_file": model / SESSION_CONFIG,
    }
    words = (f"--{flag}={shlex.quote(str(value))}" for flag, value in flags.items())
    return f"{first}\n  tensorflow_model_server {' '.join(words)}"
