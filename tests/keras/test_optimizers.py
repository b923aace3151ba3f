import keras
import numpy as np
import pytest

from tests.keras.twins import LOSS, MEGATRON, X, Y, assert_same_use, mlp, specs, twins

BUILT_IN = sorted(
    name
    for name, kind in vars(keras.optimizers).items()
    if isinstance(kind, type)
    and issubclass(kind, keras.Optimizer)
    and name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
)
QUICK = {"Adafactor", "ScheduleFreeAdamW"}


def train(optimizer, x=X):
    def use(model):
        model.compile(optimizer(), LOSS)
        return [model.train_on_batch(x, Y) for _ in range(4)]

    return use


def assert_slots_follow_weights(model):
    layouts = {tuple(w.shape): w.value.layout for w in model.trainable_weights if w.ndim == 2}
    for slot in model.optimizer.variables:
        if tuple(slot.shape) in layouts:
            assert slot.value.layout == layouts[tuple(slot.shape)]


def embedded():
    """Its first gradient is sparse."""
    layers = keras.layers
    stack = [layers.Embedding(9, 4), layers.Flatten(), layers.Dense(3, name="down")]
    return keras.Sequential([keras.Input((2,), dtype="int32"), *stack])


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in BUILT_IN]
)
def test_every_optimizer_matches_on_dense_and_sparse_gradients(name):
    models = twins(embedded, {"embeddings": ["model", None], "down/kernel": ["model", None]})
    ids = np.random.default_rng(0).integers(0, 9, (11, 2))
    assert_same_use(models, train(lambda: getattr(keras.optimizers, name)(0.02), ids), 1e-4)
    assert_slots_follow_weights(models[1])


@pytest.mark.parametrize(
    "options",
    [
        {"clipnorm": 0.1, "amsgrad": True},
        {"global_clipnorm": 0.1, "gradient_accumulation_steps": 2},
        {"clipvalue": 0.01, "use_ema": True, "ema_overwrite_frequency": 2},
    ],
)
def test_clipping_decay_accumulation_and_averaging_match(options):
    def optimizer():
        made = keras.optimizers.AdamW(0.05, weight_decay=0.5, **options)
        made.exclude_from_weight_decay(var_names=["down/bias", "up/kernel"])
        return made

    models = twins()
    assert_same_use(models, train(optimizer))
    assert_slots_follow_weights(models[1])


def test_mixed_precision_skips_the_steps_that_overflow():
    def use(model):
        model.compile(
            keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1, 0.9), 64.0), LOSS
        )
        return [model.train_on_batch(X, Y, np.full(11, weight)) for weight in (1.0, 1e9, 1.0)]

    models = twins(lambda: mlp(dtype="mixed_float16"))
    assert_same_use(models, use, 2e-3)  # Half precision has three digits.
    assert models[1].optimizer.dynamic_scale.numpy() == 32
    assert_slots_follow_weights(models[1])


def test_lora_weights_added_later_are_born_sharded_and_train():
    def use(model):
        model.get_layer("up").enable_lora(2)
        return train(lambda: keras.optimizers.Adam(0.1))(model)

    models = twins(mlp, "fsdp")
    assert_same_use(models, use)
    up = models[1].get_layer("up")
    assert specs([up.lora_kernel_a, up.lora_kernel_b]) == [("data", None)] * 2


def test_lora_weights_added_before_can_be_given_layouts():
    def build():
        model = mlp()
        model.get_layer("up").enable_lora(2)
        return model

    models = twins(build, MEGATRON | {"lora_kernel_b": [None, "model"]})
    assert_same_use(models, train(lambda: keras.optimizers.Adam(0.1)))
    assert_slots_follow_weights(models[1])
