"""One of two processes that save in the background, and then are preempted.

`python -m tests.cluster.saving_worker FOLDER handled|unhandled`
"""

import json
import os
import pathlib
import re
import signal
import sys
import threading
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.cluster.launch import ROOT

FOLDER, IS_HANDLED = pathlib.Path(sys.argv[1]), sys.argv[2] == "handled"
IN_BACKGROUND = tf.train.CheckpointOptions(enable_async=True)

# As launchers write it: with jobs that do not train, and no index where there is no choice.
config = json.loads(os.environ["TF_CONFIG"])
config["cluster"] |= {"ps": [], "evaluator": ["127.0.0.1:1"]}
del config["task"]["index"]
os.environ["TF_CONFIG"] = json.dumps(config)

signalled = threading.Event()
if IS_HANDLED:
    signal.signal(signal.SIGTERM, lambda *_: signalled.set())
dr.initialize()
os.kill(os.getpid(), signal.SIGTERM)
if not IS_HANDLED:
    time.sleep(20)
assert signalled.wait(20)

mesh = dr.Mesh({"x": 2})
rows = dr.Layout(["x"], mesh)
w, half = dr.Variable(tf.zeros([5]), rows), dr.Variable(tf.zeros([5], tf.float16), rows)
with dr.keras.scope(mesh, {"kernel": [None, "x"]}):
    layer = keras.layers.Dense(2, kernel_initializer="zeros")
    layer.build((1, 3))
count = tf.Variable(0.0)
state = tf.train.Checkpoint(w=w, half=half, kernel=layer.kernel, count=count)


@dr.function
def advance():
    for variable in w, half, layer.kernel, count:
        variable.assign_add(tf.ones(variable.shape, variable.dtype))


def assert_holds(path, value):
    for name in "w", "half", "kernel", "count":
        saved = tf.train.load_variable(path, f"{name}/.ATTRIBUTES/VARIABLE_VALUE")
        np.testing.assert_array_equal(saved, np.full(getattr(state, name).shape, value))


def training_goes_on_while_a_checkpoint_is_written():
    trained = threading.Event()

    def wait_for_training():
        assert trained.wait(120)

    options = tf.train.CheckpointOptions(
        enable_async=True, experimental_write_callbacks=[wait_for_training]
    )
    path = state.save(FOLDER / "plain" / "c", options)
    for _ in range(5):
        advance()
    trained.set()
    state.sync()
    assert path == tf.train.latest_checkpoint(FOLDER / "plain") == str(FOLDER / "plain" / "c-1")
    assert_holds(path, 0)


def a_manager_records_each_and_a_restore_waits():
    manager = tf.train.CheckpointManager(state, FOLDER / "managed", max_to_keep=2)
    for _ in range(3):
        path = manager.save(options=IN_BACKGROUND)
        advance()
    state.restore(path).assert_consumed()
    assert float(count) == 7 and int(state.save_counter) == 4
    for path, value in zip(manager.checkpoints, (6, 7), strict=True):
        assert_holds(path, value)


def a_failed_write_raises_in_all():
    (FOLDER / "file").touch()
    state.write(FOLDER / "file" / "c", IN_BACKGROUND)
    with pytest.raises(tf.errors.OpError, match="file"):
        state.sync()


def the_documented_loop_saves_when_one_process_is_preempted():
    def step(x):
        advance()
        if (x, mesh.local[0]) == (2, 1):
            os.kill(os.getpid(), signal.SIGTERM)

    page = (ROOT / "docs" / "checkpoints.md").read_text()
    code = re.search(r"## Saving on preemption.*?```python\n(.*?)```", page, re.DOTALL)[1]
    manager = tf.train.CheckpointManager(state, FOLDER / "preempted", max_to_keep=1)
    with pytest.raises(SystemExit):
        exec(code, {"dr": dr, "manager": manager, "batches": range(100), "step": step})
    assert_holds(manager.latest_checkpoint, 10)


training_goes_on_while_a_checkpoint_is_written()
a_manager_records_each_and_a_restore_waits()
a_failed_write_raises_in_all()
the_documented_loop_saves_when_one_process_is_preempted()
state.write(FOLDER / "at exit", IN_BACKGROUND)
