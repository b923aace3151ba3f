import keras
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import T, compare, kinds, layout

OPTIMIZERS = {
    "accumulation": lambda: keras.optimizers.AdamW(gradient_accumulation_steps=4),
    "clipping inside a branch": lambda: keras.optimizers.SGD(
        global_clipnorm=1.0, gradient_accumulation_steps=2
    ),
    "loss scaling": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(clipnorm=1)),
    "adafactor": keras.optimizers.Adafactor,
    "lamb": keras.optimizers.Lamb,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fsdp_reduce_scatters_its_gradients_under_any_optimizer(name):
    width = 512
    with dr.keras.scope(dr.Mesh.abstract({"data": 8}), "fsdp", batch_axis="data"):
        layers = [keras.layers.Dense(width, "relu", use_bias=False) for _ in range(2)]
        model = keras.Sequential([keras.Input((width,)), *layers])
    model.compile(OPTIMIZERS[name](), "mse")
    batch = tf.TensorSpec((8192, width))
    collectives = dr.keras.lower(model, batch, batch).collectives
    assert (
        sum(c.bytes for c in collectives if c.kind == "reduce_scatter") >= 2 * 7 / 8 * 4 * width**2
    )
    assert sum(c.bytes for c in collectives if c.kind == "all_reduce") < 64 * width


def test_a_norm_does_not_make_a_replicated_value_sharded():
    program = compare(lambda x, y: (x * 2 + y, tf.norm(x * 2)), T((8, 8)), T((8, 8), "x-"))
    assert kinds(program) == []


def test_a_large_mask_that_its_users_divide_differently_is_never_whole():
    mesh, size = dr.Mesh.abstract({"x": 8}), 4096

    def masked(rows, columns, seed):
        keep = tf.random.stateless_uniform([size, size], seed) > 0.1
        return tf.where(keep, rows, 0.0), tf.where(keep, columns, 0.0)

    specs = [dr.TensorSpec([size, size], tf.float32, layout(s, mesh)) for s in ("x-", "-x")]
    program = dr.function(masked).lower(*specs, tf.TensorSpec([2], tf.int32))
    assert program.peak_bytes_per_device < 4 * size * size
