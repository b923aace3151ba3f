"""Sharded models write the files that plain ones read, and read those that plain ones write."""

import pickle

import keras
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.cluster.launch import launch
from tests.keras.twins import (
    AXES,
    LOSS,
    MEGATRON,
    X,
    Y,
    assert_close,
    distributed,
    mlp,
    specs,
)


def trained(model):
    model.compile(keras.optimizers.Adam(0.1), LOSS)
    model.train_on_batch(X, Y)
    return model


def state(model):
    return [variable.numpy() for variable in model.weights + model.optimizer.variables]


@pytest.fixture(scope="module")
def sharded():
    return trained(distributed(mlp()))


def through_weights(source, target, folder):
    source.save_weights(folder / "model.weights.h5")
    target.load_weights(folder / "model.weights.h5")


def through_checkpoint(source, target, folder):
    path = tf.train.Checkpoint(model=source).write(str(folder / "checkpoint"))
    tf.train.Checkpoint(model=target).read(path).assert_existing_objects_matched()


@pytest.mark.parametrize("copy", [through_weights, through_checkpoint])
def test_weights_and_optimizer_state_cross_in_both_directions(copy, sharded, tmp_path):
    plain, other = mlp(), distributed(mlp(), "fsdp")
    for model in plain, other:
        model.compile("adam", LOSS)
        model.optimizer.build(model.trainable_weights)
    copy(sharded, plain, tmp_path)
    copy(plain, other, tmp_path)
    assert_close([state(plain), state(other)], [state(sharded)] * 2, tol=0)
    assert specs(other.weights[:1]) == [("data", None)]


def test_a_checkpoint_restores_optimizer_state_that_is_made_later(tmp_path):
    source, results = trained(mlp()), []
    for target in mlp(), distributed(mlp()):
        target.compile("adam", LOSS)
        through_checkpoint(source, target, tmp_path)
        target.optimizer.build(target.trainable_weights)
        results.append(state(target))
    assert_close(*results, tol=0)


def test_a_keras_file_opens_plainly_or_sharded(sharded, tmp_path):
    sharded.save(tmp_path / "model.keras")
    plain = keras.saving.load_model(tmp_path / "model.keras")
    with dr.keras.scope(dr.Mesh(AXES), MEGATRON, batch_axis="data"):
        again = keras.saving.load_model(tmp_path / "model.keras")
    assert type(plain) is type(sharded)
    assert not any(isinstance(weight.value, dr.Variable) for weight in plain.weights)
    assert specs(again.optimizer.variables[2:]) == specs(sharded.optimizer.variables[2:])
    pickled = pickle.loads(pickle.dumps(sharded))
    assert_close([state(plain), state(again), state(pickled)], [state(sharded)] * 3, tol=0)


def test_an_export_is_an_ordinary_saved_model(sharded, tmp_path):
    sharded.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "served"))
    assert_close(served.serve(X), sharded.predict_on_batch(X))
    assert_close([v.numpy() for v in served.trainable_variables], sharded.get_weights(), tol=0)
    assert b"CPU:1" not in (tmp_path / "served" / "saved_model.pb").read_bytes()
    assert specs(sharded.weights[:1]) == [(None, "model")]


def test_an_asynchronous_checkpoint_keeps_the_weights_of_its_moment(tmp_path):
    layer = distributed(mlp()).get_layer("up")
    checkpoint = tf.train.Checkpoint(kernel=layer.kernel)
    options, saved = tf.train.CheckpointOptions(enable_async=True), {}
    for _ in range(2):
        saved[checkpoint.save(str(tmp_path / "c"), options)] = layer.kernel.numpy()
        layer.kernel.assign(layer.kernel + 1)
    checkpoint.sync()
    for path, want in saved.items():
        assert_close(tf.train.load_variable(path, "kernel/.ATTRIBUTES/VARIABLE_VALUE"), want, 0)


@pytest.mark.timeout(480)
def test_the_processes_of_a_cluster_save_with_one_script_and_one_path(tmp_path):
    for code, log in launch(["-m", "tests.keras.saving_worker", tmp_path], {"worker": 2}, tmp_path):
        assert code == 0, log
