"""One of two processes that train a model together. Each checks it against its own plain one."""

import sys

import keras
import tensorflow as tf

import tf_dtensor_rewrite as dr

dr.configure_cpu_devices(2)
dr.initialize()

from tests.keras.twins import LOSS, MEGATRON, X, Y, assert_close, assert_same_use, mlp, twins  # noqa: E402

ACROSS = {"model": 2, "data": 2}  # Each process holds half of a weight.


def use(model):
    model.compile("adam", LOSS, metrics=["accuracy"])
    history = model.fit(X, Y, batch_size=6, epochs=2, verbose=0).history
    return history, model.predict(X, verbose=0), model(X)


plain, model = twins(axes=ACROSS)
assert_same_use([plain, model], use)

process = model.weights[0].value.layout.mesh.local[0]
path = f"{sys.argv[1]}/{process}.weights.h5"
model.save_weights(path)
(loaded := mlp()).load_weights(path)
assert_close(loaded.get_weights(), plain.get_weights())

# Each process is a stage of a pipeline.
stages, config = dr.keras.Parallel(stages="model"), dr.Config(microbatches=3)
plain, model = twins(mlp, stages, ACROSS, config=config)
assert_same_use([plain, model], use)
model.save_weights(path := f"{sys.argv[1]}/stages.weights.h5")
checkpoint = tf.train.Checkpoint(model=model)
sliced = checkpoint.write(f"{sys.argv[1]}/stages")
for load in (lambda: model.load_weights(path), lambda: checkpoint.read(sliced)):
    model.set_weights([0 * weight for weight in plain.get_weights()])
    load()
    assert_close(model.get_weights(), plain.get_weights())

# Where the processes differ, the leader's initial values and dropout count.
keras.utils.set_random_seed(process)
with dr.keras.scope(dr.Mesh(ACROSS), MEGATRON, batch_axis="data"):
    unseeded = mlp()
keras.utils.set_random_seed(0)
leaders = mlp()
for each in unseeded, leaders:
    each.compile("sgd", LOSS)
    each.train_on_batch(X, Y)
assert_close(unseeded.get_weights(), leaders.get_weights())
