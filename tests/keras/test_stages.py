"""`Parallel(stages=...)`: a Keras model as a pipeline, against the same model unsharded."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.keras.twins import (
    LOSS,
    MEGATRON,
    X,
    Y,
    assert_close,
    assert_same_use,
    distributed,
    mlp,
    seeded,
    twins,
)
from tf_dtensor_rewrite.keras.stage_step import balanced_parts

pytestmark = pytest.mark.timeout(300)

AXES = {"stage": 2, "data": 2}
STAGES = dr.keras.Parallel(stages="stage")
THREE = dr.Config(microbatches=3)


def stages_of(variables):
    return [int(variable.value.layout.mesh.name.split()[-1]) for variable in variables]


def dense(*widths):
    layers = [keras.layers.Dense(width, "tanh", use_bias=False) for width in widths]
    return keras.Sequential([keras.Input((6,)), *layers])


def fit(model, optimizer="sgd", x=X, y=Y):
    model.compile(optimizer, LOSS, metrics=["accuracy"])
    return model.fit(x, y, batch_size=len(x), epochs=2, verbose=0).history


def test_fit_evaluate_predict_and_checkpoints(tmp_path):
    def use(model):
        model.compile(keras.optimizers.Adam(0.01, global_clipnorm=0.1), LOSS, metrics=["accuracy"])
        weights = np.linspace(0, 2, len(X))
        history = model.fit(X, Y, 10, 2, 0, sample_weight=weights, shuffle=False).history
        return history, model.evaluate(X, Y, verbose=0), model.predict(X, verbose=0), model(X)

    layouts = dr.keras.Parallel(stages="stage", overrides=MEGATRON)
    plain, staged = twins(mlp, layouts, AXES | {"model": 2}, config=THREE)
    assert_same_use((plain, staged), use)
    assert stages_of(staged.weights) == [0, 0, 1, 1]
    assert stages_of(staged.optimizer.variables[2:]) == [0] * 4 + [1] * 4
    assert staged.weights[0].value.layout.specs == (None, "model")

    staged.save(tmp_path / "model.keras")
    assert_close(keras.models.load_model(tmp_path / "model.keras")(X), plain(X))
    path = tf.train.Checkpoint(model=staged).write(str(tmp_path / "checkpoint"))
    staged.set_weights([0 * weight for weight in staged.get_weights()])
    tf.train.Checkpoint(model=staged).read(path)
    assert_close(staged.get_weights(), plain.get_weights())


def test_without_microbatches_the_stages_take_turns_on_batches_of_any_size():
    def use(model):
        model.compile("sgd", LOSS)
        return [model.train_on_batch(X[:size], Y[:size]) for size in (11, 8, 5, 4)]

    assert_same_use(twins(mlp, STAGES, AXES), use)


def test_the_stages_take_equal_time_not_equal_numbers_of_layers():
    model = distributed(dense(64, 64, 16, 16, 16, 64, 16, 16, 3), STAGES, AXES)
    model.compile("sgd", LOSS)
    dr.keras.lower(model, tf.TensorSpec([256, 6]), tf.TensorSpec([256], tf.int32))
    assert stages_of(model.weights) == [0] * 2 + [1] * 7


def test_the_interleaved_schedule_gives_each_stage_two_parts():
    config = dr.Config(microbatches=4, schedule="interleaved")
    models = twins(lambda: dense(6, 6, 6, 6), STAGES, AXES, config=config)
    assert_same_use(models, fit)
    assert stages_of(models[1].weights) == [0, 1, 0, 1]


def test_masks_skip_connections_and_a_layer_that_is_called_twice():
    def build():
        ids = keras.Input((5,), dtype="int32")
        embedded, shared = keras.layers.Embedding(4, 8, mask_zero=True)(ids), keras.layers.Dense(8)
        hidden = shared(keras.layers.Dense(8, "tanh")(keras.layers.Dense(8)(shared(embedded))))
        return keras.Model(ids, keras.layers.Dense(4)(keras.layers.Add()([hidden, embedded])))

    ids = np.random.default_rng(0).integers(0, 4, (12, 5))
    models = twins(build, STAGES, AXES, config=THREE)
    assert_same_use(models, lambda model: fit(model, x=ids, y=ids[:, ::-1]))
    assert not dr.keras.lower(models[1], ids, ids).microbatches.stalls


def test_a_subclassed_model_adds_to_a_value_of_an_earlier_stage():
    class Residual(keras.Model):
        def __init__(self):
            super().__init__()
            self.blocks = [keras.layers.Dense(6, "tanh") for _ in range(4)]
            self(X)

        def call(self, x):
            for block in self.blocks:
                x = x + block(x)
            return x

    assert_same_use(twins(Residual, STAGES, AXES, config=THREE), fit)


def test_loss_scaling_and_batch_normalisation():
    def build():
        layers = keras.layers.Dense(6), keras.layers.BatchNormalization(), keras.layers.Dense(6)
        return keras.Sequential([keras.Input((6,)), *layers])

    def use(model):
        return fit(model, keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1)))

    models = twins(build, STAGES, AXES, config=THREE)
    assert_same_use(models, use)
    assert "Stall: Mean" in str(dr.keras.lower(models[1], X, Y))


def test_weights_are_born_spread_over_the_stages_of_one_device_each():
    with dr.keras.scope(dr.Mesh({"stage": 2}), STAGES, config=THREE):
        model = seeded(mlp)
    assert model.weights[0].value.layout.axes == ("stage",)
    assert_same_use((seeded(mlp), model), fit)


@pytest.mark.parametrize(
    ("layouts", "message"),
    [
        ({"stages": "stages"}, "Did you mean 'stage'"),
        ({"stages": "data"}, "Parallel.stages and batch_axis are both 'data'"),
        ({"stages": "stage", "overrides": {"up/bias": ["stage"]}}, "the layout for 'up/bias'"),
        ({"overrides": "fsdp"}, "maps a regex to specs"),
    ],
)
def test_bad_options_are_refused(layouts, message):
    with pytest.raises(dr.LayoutError, match=message):
        distributed(mlp(), dr.keras.Parallel(**layouts), AXES)


def test_more_stages_than_layers_are_refused():
    with pytest.raises(dr.UnsupportedError, match="calls only 1 layer"):
        distributed(dense(3), STAGES, AXES).predict(X, verbose=0)


def test_the_longest_part_is_as_short_as_can_be():
    assert balanced_parts([0, 2, 2, 2, 2, 4], 2) == [0, 0, 0, 0, 1, 1]
    assert balanced_parts([9, 1, 1, 1, 1], 3) == [0, 1, 1, 2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_llama_on_stages_by_data_by_tensor(tied):
    keras_hub = pytest.importorskip("keras_hub")
    tokens = np.random.default_rng(0).integers(1, 48, (20, 8, 9))
    x = [{"token_ids": t[:, :-1], "padding_mask": np.arange(8) < t[:, :1] % 5 + 4} for t in tokens]

    def build():
        sizes = {"hidden_dim": 16, "intermediate_dim": 32, "num_key_value_heads": 2}
        backbone = keras_hub.models.Llama3Backbone(
            48, 4, 4, dropout=0.1, tie_word_embeddings=tied, **sizes
        )
        return keras_hub.models.Llama3CausalLM(backbone)

    def use(model):
        optimizer = keras.optimizers.AdamW(1e-3, global_clipnorm=0.5)
        model.compile(optimizer=optimizer, loss=LOSS, sampler="greedy")
        losses = [model.train_on_batch(a, t[:, 1:], a["padding_mask"]) for a, t in zip(x, tokens)]
        return losses, model.generate(x[0], stop_token_ids=None)["token_ids"]

    tensor = {
        "(query|key|value)/kernel": [None, "model", None],
        "attention_output/kernel": ["model", None, None],
        "(gate|intermediate)_dense/kernel": [None, "model"],
        "output_dense/kernel": ["model", None],
    }
    layouts = dr.keras.Parallel(stages="stage", overrides=tensor)
    models = twins(build, layouts, AXES | {"model": 2}, config=dr.Config(microbatches=4))
    assert_same_use(models, use, 1e-4)
    found = dr.keras.lower(models[1], x[0], tokens[0, :, 1:], x[0]["padding_mask"]).microbatches
    assert [stage.mesh.size for stage in found.stages] == [4, 4]
