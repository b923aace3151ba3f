"""The workloads of `benchmarks.cluster`, and the engines that run them in two processes."""

import dataclasses
import functools
import itertools
import os
import time
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

import tf_dtensor_rewrite as dr
from benchmarks import engines, workloads
from benchmarks.engines import dtensor

PROCESSES = 2
STEPS = {
    "wide": (functools.partial(workloads.mlp, width=512, layers=12, fsdp=False), 512),
    "deep": (functools.partial(workloads.mlp, width=128, layers=100, fsdp=False), 64),
    "transformer": (
        functools.partial(workloads.transformer, length=64, width=256, heads=8, layers=4),
        16,
    ),
}
"""For each hand-written step, what makes it for a number of rows, and the rows of a whole batch."""

FIT_LAYERS, FIT_WIDTH, FIT_ROWS = 12, 512, 512


class Refusal(Exception):
    """An engine cannot run a workload."""


class Step(NamedTuple):
    seconds: float
    loss: float


def join(names, config):
    """Starts the runtime that the engines of these names share, and returns the engines."""
    task = config["task"]["index"]
    if names == ["mirrored"]:
        return {"mirrored": Mirrored(task)}
    if names[0].startswith("dtensor"):
        del os.environ["TF_CONFIG"]
        os.environ["DTENSOR_JOBS"] = ",".join(config["cluster"]["worker"])
        os.environ["DTENSOR_JOB_NAME"], os.environ["DTENSOR_CLIENT_ID"] = "worker", str(task)
        dtensor.initialize_accelerator_system("CPU")
        return {name: DTensor(task, fsdp=name.endswith("fsdp")) for name in names}
    dr.initialize()
    return {name: Alone(task) if name == "alone" else Rewrite(name == "fsdp") for name in names}


def trainer(engine, workload):
    """A function that runs a number of steps of a workload, and returns a Step for each."""
    if workload == "fit":
        return engine.fit()
    step = engine.step(*STEPS[workload])

    def timed_step():
        start, loss = time.perf_counter(), step()
        return Step(time.perf_counter() - start, loss)

    return lambda count: [timed_step() for _ in range(count)]


def on_one_axis(work, fsdp):
    """The workload with its batch split between the processes, and under FSDP its matrices too."""

    def placed(array):
        first = "data" if fsdp and array.ndim > 1 else None
        return array, (first, *[None] * array.ndim)[: array.ndim]

    state = {name: placed(array) for name, (array, _) in work.state.items()}
    return dataclasses.replace(work, axes={"data": PROCESSES}, state=state)


def own_share(make, rows, task):
    """The workload on one process's rows of the batch."""
    inputs = [(np.split(array, PROCESSES)[task], specs) for array, specs in make(rows).inputs]
    return dataclasses.replace(make(rows // PROCESSES), inputs=inputs)


def keras_model():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(FIT_WIDTH, "tanh") for _ in range(FIT_LAYERS)]
    model = keras.Sequential([keras.Input([FIT_WIDTH]), *layers])
    model.compile(keras.optimizers.Adam(1e-4), "mse")
    return model


def keras_trainer(model, rows):
    """Times `fit` from the end of one step to the end of the next, so with its input pipeline."""
    x = workloads.normal(FIT_ROWS, FIT_WIDTH)[:rows]
    batches = tf.data.Dataset.from_tensors((x, np.sin(x)))

    def train(count):
        ends = [(time.perf_counter(), None)]
        clock = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda _, logs: ends.append((time.perf_counter(), logs["loss"]))
        )
        model.fit(batches.repeat(count), callbacks=[clock], shuffle=False, verbose=0)
        pairs = itertools.pairwise(ends)
        return [Step(end - start, float(loss)) for (start, _), (end, loss) in pairs]

    return train


@dataclasses.dataclass
class Alone:
    """Plain TensorFlow on this process's rows, with no communication. Both processes run it."""

    task: int

    def step(self, make, rows):
        return engines.TensorFlow(own_share(make, rows, self.task), variables=True)

    def fit(self):
        return keras_trainer(keras_model(), FIT_ROWS // PROCESSES)


@dataclasses.dataclass
class Rewrite:
    fsdp: bool

    def step(self, make, rows):
        return _RewriteStep(on_one_axis(make(rows), self.fsdp), variables=True)

    def fit(self):
        mesh, layouts = dr.Mesh({"data": PROCESSES}), "fsdp" if self.fsdp else {}
        model = dr.keras.distribute(keras_model(), mesh, layouts, batch_axis="data")
        return keras_trainer(model, FIT_ROWS)


class _RewriteStep(engines.Rewrite):
    def layout(self, specs, far):
        return dr.Layout(specs, dr.Mesh(self.work.axes))


class Mirrored:
    def __init__(self, task):
        self.task, self.strategy = task, tf.distribute.MultiWorkerMirroredStrategy()

    def step(self, make, rows):
        with self.strategy.scope():
            return _MirroredStep(own_share(make, rows, self.task), variables=True)

    def fit(self):
        with self.strategy.scope():
            train = keras_trainer(keras_model(), FIT_ROWS)
        try:
            train(1)
        except ValueError as error:
            raise Refusal(str(error)[:80]) from error
        with self.strategy.scope():
            return keras_trainer(keras_model(), FIT_ROWS)


class _MirroredStep(engines.TensorFlow):
    def ops(self):
        ops = super().ops()
        own_value_and_grad = ops.value_and_grad

        def value_and_grad(loss, weights):
            own = own_value_and_grad(loss, weights)
            return tf.distribute.get_replica_context().all_reduce("MEAN", own)

        ops.value_and_grad = value_and_grad
        return ops

    def wrap(self, step):
        strategy = tf.distribute.get_strategy()
        return tf.function(lambda *args: strategy.run(step.python_function, args), autograph=False)


@dataclasses.dataclass
class DTensor:
    task: int
    fsdp: bool

    def step(self, make, rows):
        return _DTensorStep(on_one_axis(make(rows), self.fsdp), variables=True)

    def fit(self):
        raise Refusal("Keras 3 has no DTensor variables.")


class _DTensorStep(engines.DTensor):
    def __call__(self):
        try:
            return super().__call__()
        except tf.errors.UnknownError as error:  # What DTensor raises if it cannot partition.
            raise Refusal(error.message[:120]) from error

    def layout(self, specs, far):
        return dtensor.Layout([axis or dtensor.UNSHARDED for axis in specs], _dtensor_mesh())

    def place(self, placed, far):
        array, specs = placed
        own = np.split(array, PROCESSES)[dtensor.client_id()] if "data" in specs else array
        return dtensor.pack([tf.constant(own)], self.layout(specs, far))


@functools.cache
def _dtensor_mesh():
    return dtensor.create_distributed_mesh([("data", PROCESSES)], device_type="CPU")
