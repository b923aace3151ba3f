"""One of two processes that feed Keras. Each checks the result against its own plain model."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr

dr.configure_cpu_devices(2)
dr.initialize()

from tests.cluster.checks import process  # noqa: E402
from tests.cluster.data_checks import from_function, refused, side_by_side  # noqa: E402
from tests.keras.twins import LOSS, X, Y, assert_close, twins  # noqa: E402

WEIGHTS = np.linspace(0.5, 2, len(X), dtype="float32")
Dataset = tf.data.Dataset


def make(context):
    """Pipeline 0 has batches of 2 and 1, and pipeline 1 has four of 2."""
    own = slice(3, None) if context.input_pipeline_id else slice(3)
    return Dataset.from_tensor_slices((X[own], Y[own], WEIGHTS[own])).batch(2)


def use(model, data):
    model.compile("sgd", LOSS, weighted_metrics=["accuracy"], steps_per_execution=2)
    options = {"shuffle": False, "verbose": 0}
    unweighted = data.map(lambda x, y, weights: (x, y))
    return [
        model.fit(data, epochs=2, validation_data=data, **options).history,
        model.fit(data, epochs=2, steps_per_epoch=2, **options).history,
        model.fit(unweighted, class_weight={0: 1.0, 1: 2.0, 2: 3.0}, **options).history,
        model.evaluate(data, verbose=0),
        model.predict(data, verbose=0),
        model.get_weights(),
    ]


plain, model = twins()
mesh = model.weights[0].value.layout.mesh
rows, numbers = dr.Layout(["data", None], mesh), dr.Layout(["data"], mesh)
data, pipelines = from_function(make, (rows, numbers, numbers))
batches = side_by_side(pipelines)
joined = Dataset.from_generator(lambda: batches, output_signature=pipelines[0].element_spec)
assert_close(use(model, data), use(plain, joined.apply(tf.data.experimental.assert_cardinality(4))))


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.x[4 * index : 4 * index + 4], self.y[4 * index : 4 * index + 4]


def inputs(x):
    """The same examples in each form that `fit` shuffles differently in every process."""
    order = np.random.permutation(len(x))
    yield {"x": x, "y": Y, "batch_size": 4}
    yield {"x": Dataset.from_tensor_slices((x, Y)).shuffle(len(x)).batch(4)}
    yield {"x": Batches(x[order], Y[order])}


# With a model that does not learn, an epoch's mean error tells whether each example came once.
keras.utils.set_random_seed(process())
model = dr.keras.distribute(
    keras.Sequential([keras.Input((6,)), keras.layers.Dense(1)]), mesh, {}, batch_axis="data"
)
model.compile(keras.optimizers.SGD(0.0), "mse")
error = model.evaluate(X, Y, batch_size=4, verbose=0)
for arguments in inputs(X):
    assert model.fit(**arguments, epochs=2, verbose=0).history["loss"] == pytest.approx([error] * 2)

own = X + process()
for arguments in [*inputs(own), {"x": ((own[:4], Y[:4]) for _ in range(3))}]:
    with refused():
        model.fit(**arguments, verbose=0)
for call in (
    lambda: model.fit(X, Y, batch_size=4, validation_data=(own, Y), verbose=0),
    lambda: model.predict(own, verbose=0),
    lambda: model.train_on_batch(own, Y),
):
    with refused():
        call()
