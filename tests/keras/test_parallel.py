"""`Parallel`: layouts from the model's graph, and the same answers as without them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tf_dtensor_rewrite as dr
from tests.keras.twins import LOSS, X, Y, assert_same_use, mlp, seeded, specs
from tf_dtensor_rewrite.keras import Parallel

COLUMN, ROW, WHOLE = (None, "model"), ("model", None), (None, None)
MESH = {"data": 2, "model": 2}


def chain(*widths):
    dense = [layers.Dense(width, "relu", use_bias=False) for width in widths[1:]]
    return keras.Sequential([keras.Input(widths[:1]), *dense])


def planned(model, parallel, axes=MESH, **options):
    return dr.keras.distribute(model, dr.Mesh.abstract(axes), parallel, **options)


def twins(build, parallel, axes=MESH, **options):
    return seeded(build), dr.keras.distribute(seeded(build), dr.Mesh(axes), parallel, **options)


def fit(model, x=X, y=Y):
    model.compile("adam", LOSS)
    return model.fit(x, y, batch_size=len(x), epochs=2, verbose=0, shuffle=False).history


class Subclassed(keras.Model):
    """Its inputs are strings, so no guess from their shapes can trace it."""

    def __init__(self):
        super().__init__()
        self.up, self.down = layers.Dense(8, "tanh", use_bias=False), layers.Dense(3)

    def call(self, text):
        return self.down(self.up(tf.strings.to_number(text)))


TEXT = tf.strings.as_string(X)


def subclassed():
    model = Subclassed()
    model(TEXT)
    return model


class Routed(layers.Layer):
    """A mixture in which each expert takes at most `capacity` tokens of each example."""

    def __init__(self, experts, hidden, capacity):
        super().__init__()
        self.experts, self.hidden, self.capacity = experts, hidden, capacity

    def build(self, shape):
        self.router = self.add_weight((shape[-1], self.experts), name="router")
        self.up = self.add_weight((self.experts, shape[-1], self.hidden), name="up")
        self.down = self.add_weight((self.experts, self.hidden, shape[-1]), name="down")

    def call(self, x):
        gates = ops.softmax(x @ self.router)
        picked = ops.one_hot(ops.argmax(gates, -1), self.experts)
        slots = ops.one_hot(ops.cast(ops.cumsum(picked, 1) * picked, "int32") - 1, self.capacity)
        hidden = ops.einsum("ebcw,ewh->ebch", ops.einsum("bsec,bsw->ebcw", slots, x), self.up)
        results = ops.einsum("ebch,ehw->ebcw", ops.relu(hidden), self.down)
        return ops.einsum("bsec,ebcw->bsw", slots * gates[..., None], results)


def mixture():
    head = [layers.GlobalAveragePooling1D(), layers.Dense(3)]
    return keras.Sequential([keras.Input((8, 8)), Routed(4, 64, 3), *head])


def test_dense_layers_are_paired_by_column_and_by_row():
    model = planned(chain(16, 64, 16, 64, 16), Parallel(tensor="model"))
    assert specs(model.weights) == [COLUMN, ROW, COLUMN, ROW]


def test_a_large_layer_without_a_partner_is_sharded_and_a_small_one_is_not():
    assert WHOLE not in specs(planned(chain(32, 32, 32, 32), Parallel(tensor="model")).weights)
    model = planned(chain(16, 64, 16, 2), Parallel(tensor="model"))
    assert specs(model.weights) == [COLUMN, ROW, WHOLE]


def test_square_layers_with_skip_connections_are_sharded_by_row():
    x = hidden = keras.Input((16,))
    for _ in range(2):
        hidden = hidden + layers.Dense(16, "relu", use_bias=False)(hidden)
    assert specs(planned(keras.Model(x, hidden), Parallel(tensor="model")).weights) == [ROW, ROW]


@pytest.mark.parametrize("length", [8, 512])
def test_a_table_of_positions_stays_whole_however_large(length):
    class Positions(layers.Layer):
        def build(self, shape):
            self.table = self.add_weight((512, shape[-1]))

        def call(self, x):
            return x + self.table[: x.shape[1]]

    x = keras.Input((length, 16))
    hidden = Positions()(x)
    model = keras.Model(x, hidden + layers.Dense(16)(layers.Dense(32)(hidden)))
    assert specs(planned(model, Parallel(tensor="model")).weights)[:2] == [WHOLE, COLUMN]


def test_attention_is_sharded_by_head_whatever_its_weights_are_called():
    x = keras.Input((None, 16))
    model = keras.Model(x, x + layers.MultiHeadAttention(4, 4, use_bias=False)(x, x))
    heads = [(None, "model", None)] * 3 + [("model", None, None)]
    assert specs(planned(model, Parallel(tensor="model")).weights) == heads


def test_fsdp_takes_the_other_dimension_and_splits_the_batch():
    models = twins(mlp, Parallel(tensor="model", fsdp="data"))
    kernels = [("data", "model"), ("model", "data")]
    assert specs(planned(chain(8, 16, 8), Parallel(tensor="model", fsdp="data")).weights) == kernels
    assert_same_use(models, fit)
    placements = dr.keras.lower(models[1], X[:8], Y[:8]).placements
    assert {p.layout.specs[0] for p in placements if p.role == "input"} == {"data"}


def test_several_batch_axes_give_hsdp():
    axes = {"replica": 2, "shard": 2}
    models = twins(mlp, Parallel(fsdp="shard"), axes, batch_axis=("replica", "shard"))
    assert_same_use(models, fit)
    assert {w.value.layout.axes for w in models[1].weights} == {(), ("shard",)}
    placements = dr.keras.lower(models[1], X[:8], Y[:8]).placements
    assert {p.layout.specs[0] for p in placements if p.role == "input"} == {("replica", "shard")}


def test_the_optimizer_alone_is_sharded_at_the_traffic_of_data_parallelism():
    def plan(parallel):
        model = planned(chain(256, 256, 256), parallel, {"data": 4}, batch_axis="data")
        model.compile("adam", "mse")
        return model, dr.keras.lower(model, *[tf.TensorSpec([512, 256])] * 2)

    (_, replicated), (model, sharded) = plan(Parallel()), plan(Parallel(optimizer="data"))
    assert specs(model.weights) == [WHOLE] * 2
    assert specs(model.optimizer.variables[2:]) == [("data", None)] * 4
    assert sharded.bytes_per_device == replicated.bytes_per_device
    assert sharded.peak_bytes_per_device < 0.8 * replicated.peak_bytes_per_device


def test_an_optimizer_that_has_state_already_is_sharded_too():
    plain, model = seeded(mlp), seeded(mlp)
    assert_same_use((plain, model), fit)
    dr.keras.distribute(model, dr.Mesh(MESH), Parallel(tensor="model", optimizer="data"))
    assert model.optimizer.variables[2].value.layout.specs == ("data", "model")
    assert_same_use((plain, model), lambda each: each.train_on_batch(X, Y))


def test_routed_tokens_reach_their_experts_by_all_to_all():
    models = twins(mixture, Parallel(expert="data"), {"data": 4}, batch_axis="data")
    assert specs(models[1].weights)[:3] == [WHOLE, ("data", None, None), ("data", None, None)]
    x = np.random.default_rng(0).normal(size=(8, 8, 8)).astype("float32")
    assert_same_use(models, lambda model: fit(model, x, Y[:8]))
    kinds = {each.kind for each in dr.keras.lower(models[1], x, Y[:8]).collectives}
    assert kinds == {"all_to_all", "all_reduce"}


def test_each_kind_takes_a_dimension_of_its_own():
    parallel = Parallel(expert="e", tensor="t", fsdp="f")
    model = planned(mixture(), parallel, dict.fromkeys("etf", 2))
    assert specs(model.weights)[1:3] == [("e", "f", "t"), ("e", "t", "f")]


def test_stages_combine_with_the_other_kinds():
    parallel = Parallel(tensor="model", optimizer="data", stages="stage")
    config = dr.Config(microbatches=2)
    models = twins(lambda: chain(6, 16, 6, 16, 3), parallel, MESH | {"stage": 2}, config=config)
    assert_same_use(models, lambda model: fit(model, X[:8], Y[:8]))
    assert specs(models[1].weights) == [COLUMN, ROW, COLUMN, ROW]
    assert len({weight.value.layout.mesh for weight in models[1].weights}) == 2


def test_a_scope_lays_out_its_models_as_it_closes():
    with dr.keras.scope(dr.Mesh(MESH), Parallel(tensor="model"), batch_axis="data"):
        model = seeded(lambda: chain(6, 8, 3))
    assert specs(model.weights) == [COLUMN, ROW]
    assert_same_use((seeded(lambda: chain(6, 8, 3)), model), fit)


def test_a_model_that_declares_no_inputs_is_laid_out_at_its_first_batch():
    models = twins(subclassed, Parallel(tensor="model"), batch_axis="data")
    assert_same_use(models, lambda model: fit(model, TEXT))
    assert specs(models[1].weights) == [COLUMN, ROW, (None,)]


def test_weights_stay_where_a_function_of_the_users_has_found_them():
    plain, model = twins(subclassed, Parallel(tensor="model"))
    own = dr.function(lambda text: model(text))
    own(TEXT)
    model.predict(TEXT, verbose=0)
    np.testing.assert_allclose(own(TEXT), plain(TEXT), atol=1e-5)


def test_lora_follows_its_kernel():
    def tune(model):
        model.layers[0].enable_lora(2)
        return fit(model)

    models = twins(lambda: chain(6, 8, 3), Parallel(tensor="model"), batch_axis="data")
    assert_same_use(models, tune)
    assert specs(models[1].layers[0].trainable_weights) == [WHOLE, COLUMN]


def test_overrides_win_and_the_mapping_gives_the_same_layouts_again():
    def blocks():
        sizes = [(f"{name}_{i}", n) for i in range(3) for name, n in (("up", 32), ("down", 8))]
        dense = (layers.Dense(n, use_bias=False, name=name) for name, n in sizes)
        return keras.Sequential([keras.Input((8,)), *dense], name="net")

    model = planned(blocks(), Parallel(tensor="model", overrides={"down_2/kernel": [None, None]}))
    mapping = dr.keras.layout_map(model)
    assert mapping == {
        r"^net/up_\d+/kernel": [None, "model"],
        "^net/down_0/kernel": ["model", None],
        "^net/down_1/kernel": ["model", None],
    }
    assert specs(planned(blocks(), mapping).weights) == specs(model.weights)


@pytest.mark.parametrize(
    ("fields", "batch_axis", "message"),
    [
        ({"tensor": "modle"}, None, "Parallel.tensor is 'modle'.*Did you mean 'model'"),
        ({"tensor": "data"}, "data", "Parallel.tensor and batch_axis are both 'data'"),
        ({"tensor": "model", "fsdp": ["data", "model"]}, None, "and Parallel.fsdp are both"),
        ({"fsdp": ("data", "data")}, None, "names 'data' twice"),
        ({"fsdp": True}, None, "Parallel.fsdp is True, but the mesh has the axes"),
        ({"expert": "model"}, None, "no weight stacks the matrices"),
    ],
)
def test_bad_settings_are_refused_and_change_nothing(fields, batch_axis, message):
    model = mlp()
    with pytest.raises(dr.LayoutError, match=message):
        planned(model, Parallel(**fields), batch_axis=batch_axis)
    assert not any(isinstance(weight.value, dr.Variable) for weight in model.weights)
