"""Whole programs on the simulated TPU, against unsharded TensorFlow."""

import re
import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import T, assert_holds, compare, grad, kinds, layout
from tests.pages import before_and_after, mirrored_strategy, run_program
from tf_dtensor_rewrite.collectives import xla

pytestmark = pytest.mark.tpu


def normalised(x):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-5)


def transformer_step(tokens, labels, *weights):
    table, query, key, value, mixer, up, down = weights
    with tf.GradientTape() as tape:
        x = tf.gather(table, tokens)
        q, k, v = (tf.einsum("bsd,dhk->bshk", normalised(x), w) for w in (query, key, value))
        mask = tf.linalg.band_part(tf.ones([tokens.shape[1]] * 2), -1, 0)
        attention = tf.nn.softmax(tf.einsum("bshk,bthk->bhst", q, k) / 8 - 1e9 * (1 - mask))
        x += tf.einsum("bshk,hkd->bsd", tf.einsum("bhst,bthk->bshk", attention, v), mixer)
        x += tf.nn.gelu(normalised(x) @ up) @ down
        logits = tf.matmul(normalised(x), table, transpose_b=True)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
    for weight, gradient in zip(weights, tape.gradient(loss, weights)):
        weight.assign_sub(0.1 * tf.convert_to_tensor(gradient))
    return loss


@pytest.mark.parametrize(
    ("batch", "vocabulary", "heads", "hidden", "d"),
    [(4, 16, 4, 16, "-"), (3, 13, 6, 10, "-"), (4, 16, 4, 16, "x")],
    ids=["megatron", "uneven", "fsdp"],
)
def test_a_transformer_trains_in_one_computation(tpu, mesh, batch, vocabulary, heads, hidden, d):
    tokens = T((batch, 5), "x-", "int32", high=vocabulary)
    weights = [((vocabulary, 8), f"y{d}"), *[((8, heads, 2), f"{d}y-")] * 3]
    weights += [((heads, 2, 8), f"y-{d}"), ((8, hidden), f"{d}y"), ((hidden, 8), f"y{d}")]
    weights = [T(shape, spec, variable=True) for shape, spec in weights]
    program = compare(transformer_step, tokens, tokens, *weights, mesh=mesh)
    assert "all_reduce" in kinds(program) and not program.fallbacks
    assert len(tpu.modules) == 1


def test_the_example_resumes_under_another_parallelism_with_the_unsharded_losses(
    tpu, strategy, tmp_path, capfd
):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_on_tpu.py"))
    losses = example["train"](strategy, tmp_path, model_parallelism=4, steps=12, save_every=5)
    (module,) = tpu.modules
    assert all(kind in module for kind in ("all_gather", "reduce_scatter", "all_reduce"))
    losses += example["train"](strategy, tmp_path, model_parallelism=2, steps=30)
    printed = re.findall("^loss (.*)", capfd.readouterr().err, re.MULTILINE)
    np.testing.assert_allclose(list(map(float, printed)), losses, rtol=1e-6)

    batches = example["own_batches"](tf.distribute.InputContext()).take(30)
    want = list(map(tf.function(example["Model"]().train_step), batches))
    np.testing.assert_allclose(losses, want, rtol=1e-4)
    assert losses[-1] < losses[0] / 2


def test_a_move_from_a_tpu_strategy_keeps_the_losses(tpu, strategy, tmp_path):
    before, after = before_and_after("A TPUStrategy loop")
    on_cpus = mirrored_strategy([f"CPU:{index}" for index in range(8)])
    want = run_program(before, tmp_path / "before.py", strategy=on_cpus)["losses"]
    got = run_program(after, tmp_path / "after.py", strategy=strategy)["losses"]
    np.testing.assert_allclose(got, want, rtol=1e-5)
    assert any("all_reduce" in module for module in tpu.modules)


def test_wrong_groups_are_noticed(tpu, mesh, monkeypatch):
    """The comparisons above mean something."""
    reduce = xla._reduce

    def across(b, value, result, groups, *rest):
        return reduce(b, value, result, groups.T.reshape(groups.shape), *rest)

    monkeypatch.setattr(xla, "_reduce", across)
    with pytest.raises(AssertionError, match="Not equal"):
        compare(tf.matmul, T((4, 8), "xy"), T((8, 2), "y-"), mesh=mesh, out="x-")


def assert_fit_alike(plain, sharded, x, y):
    fits = [model.fit(x, y, 8, epochs=2, shuffle=False, verbose=0) for model in (plain, sharded)]
    np.testing.assert_allclose(*(fit.history["loss"] for fit in fits), rtol=1e-4)
    for want, got in zip(plain.get_weights(), sharded.get_weights(), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_keras_fits_as_it_does_unsharded(tpu, mesh):
    def model():
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(12, "relu", name="up"), keras.layers.Dropout(0.25, seed=1)]
        built = keras.Sequential([keras.Input((5,)), *layers, keras.layers.Dense(3, name="down")])
        built.compile(keras.optimizers.Adam(0.01), "mse")
        return built

    x, y = T((16, 5)).array(), T((16, 3)).array()
    layouts = {".*up/kernel": (None, "y"), ".*down/kernel": ("y", None)}
    assert_fit_alike(model(), dr.keras.distribute(model(), mesh, layouts, batch_axis="x"), x, y)
    assert len(tpu.modules) == 1 and "all_reduce" in tpu.modules[0]


def test_a_loop_with_collectives_stays_on_the_cores(tpu, mesh):
    def iterate(x, w):
        def body(i, x):
            w.assign_add(0.01 * tf.matmul(x, x, transpose_a=True))
            return i + 1, tf.tanh(tf.roll(x, 1, 0) @ w)

        return tf.while_loop(lambda i, x: (i < 3) & (tf.norm(x) > 0), body, (0, x))[1] @ w

    compare(iterate, T((5, 6), "xy"), T((6, 6), "y-", variable=True), mesh=mesh)
    assert len(tpu.modules) == 1 and "hlo.while" in tpu.modules[0]


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_all_cores_take_one_branch(tpu, mesh, sign):
    def branch(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.cond(sign * tf.reduce_sum(x) > 0, lambda: tf.sin(x * x) * x, lambda: x[::-1])
        return y, tape.gradient(y, x)

    compare(branch, T((5, 6), "xy"), mesh=mesh)
    assert len(tpu.modules) == 1


@pytest.mark.parametrize("bound", [3, None])
def test_a_loop_is_differentiated(tpu, mesh, bound):
    def gradient(x, w):
        def body(i, x):
            return i + 1, tf.tanh(x @ w)

        with tf.GradientTape() as tape:
            y = tf.while_loop(lambda i, _: i < 3, body, (0, x), maximum_iterations=bound)[1]
        return tape.gradient(y, w)

    compare(gradient, T((5, 6), "x-"), T((6, 6), "-y", variable=True), mesh=mesh)
    assert len(tpu.modules) == 1


def test_slices_are_assigned(tpu, mesh):
    def assign(x, v, at):
        v[1::2, -1].assign(7.0)
        v[at].assign(x[0])
        v[3:0:-1, :2].assign(x[:3, 4:])
        return v + x

    x, v = T((5, 6), "xy"), T((5, 6), "y-", variable=True)
    compare(assign, x, v, T((), dtype="int32", value=4), mesh=mesh, tol=0)


@pytest.mark.parametrize("spec", ["yx", "--"])
def test_a_variable_is_read_and_updated_by_index(tpu, mesh, spec):
    def update(v, rows, amounts):
        points = tf.stack([rows, rows + 1], 1)
        v.scatter_add(tf.IndexedSlices(amounts, rows))
        v.scatter_sub(tf.IndexedSlices(2 * amounts, rows[::-1]))
        v.scatter_nd_add(points, amounts[:, 0])
        v.scatter_nd_sub(points, amounts[:, 1])
        v.scatter_nd_update(points[:1], amounts[:1, 2])
        v[1:3, 0].assign(5.0)
        return v.gather_nd(points), v.sparse_read(rows)

    rows = T((3,), dtype="int32", value=[4, 0, 4])
    compare(update, T((5, 6), spec, variable=True), rows, T((3, 6), "-x"), mesh=mesh)


@pytest.mark.parametrize("spec", ["-xy", "---"])
def test_a_scan_and_its_gradient_fill_tensor_arrays(tpu, mesh, spec):
    def scan(x):
        return tf.scan(lambda total, item: tf.tanh(total) + item, x)

    compare(lambda x: [scan(x), grad(scan)(x)], T((3, 5, 6), spec), mesh=mesh)
    assert len(tpu.modules) == 1


def test_an_lstm_trains_as_it_does_unsharded(tpu, mesh):
    def model():
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Embedding(10, 4), keras.layers.LSTM(4), keras.layers.Dense(10)]
        built = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
        built.compile(keras.optimizers.SGD(1.0), keras.losses.SparseCategoricalCrossentropy(True))
        return built

    x, y = T((4, 3), dtype="int32").array(), T((4,), dtype="int32").array()
    layouts = {"embeddings": ("y", None)}
    assert_fit_alike(model(), dr.keras.distribute(model(), mesh, layouts, batch_axis="x"), x, y)
    assert len(tpu.modules) == 1


@pytest.mark.parametrize(("limit", "element"), [(4, "f32"), (8, "bf16")])
def test_a_large_group_sums_bfloat16_in_float32(tpu, mesh, limit, element):
    terms = [[256], *[[1]] * 7] if element == "f32" else 1  # In bfloat16, 256 + 1 is 256.
    x = dr.shard(T((8, 2), dtype="bfloat16", value=terms).array(), layout("(xy)-", mesh))
    config = dr.Config(bf16_max_group_size=limit)
    total = dr.function(lambda x: tf.matmul(x[:, :1] * 0 + 1, x, True), config=config)(x)
    assert total.numpy().tolist() == [[264 if element == "f32" else 8] * 2]
    assert re.findall(r"all_reduce.*?tensor<(b?f\d+)>", tpu.modules[0], re.DOTALL) == [element]


DRAWS = {
    "uniform": lambda seed: tf.random.stateless_uniform([9, 7], seed),
    "aligned": lambda seed: tf.random.stateless_uniform([8, 16], seed),
    "bfloat16": lambda seed: tf.random.stateless_uniform([9, 7], seed, dtype=tf.bfloat16),
    "float16": lambda seed: tf.random.stateless_uniform([9, 7], seed, dtype=tf.float16),
    "integers": lambda seed: tf.random.stateless_uniform([9, 7], seed, -5, 1000, tf.int32),
    "bits": lambda seed: tf.random.stateless_uniform([9, 7], seed, None, None, tf.uint32),
    "normal": lambda seed: tf.random.stateless_normal([9, 7], seed),
    "truncated": lambda seed: tf.random.stateless_truncated_normal([9, 7], seed),
    "float64": lambda seed: tf.random.stateless_uniform([9, 7], seed, dtype=tf.float64),
}


@pytest.mark.parametrize("name", DRAWS)
def test_stateless_random_numbers_are_those_of_the_cpu(tpu, mesh, name):
    seed = T((2,), dtype="int32", value=[-3, 2**31 - 1])
    compare(DRAWS[name], seed, mesh=mesh, out="xy", tol=1e-5 if name == "normal" else 0)
    assert "rng" not in "".join(tpu.modules)


def test_replicas_agree_on_a_stateful_draw(tpu, mesh):
    x = dr.shard(np.zeros((4, 3), np.float32), layout("x-", mesh))
    noisy = dr.function(lambda x: x + tf.random.normal([4, 3]))
    first = noisy(x)
    assert_holds(first, first.numpy(), tol=0)
    assert len(np.unique([first.numpy(), noisy(x).numpy()])) == 24


@pytest.mark.parametrize("spec", ["--", "-y", "y-", "xy"])
def test_an_index_out_of_range_reads_the_nearest_item_in_any_layout(tpu, mesh, spec):
    def read(table, ids):
        points = tf.stack([ids, ids[::-1]], 1)
        return tf.gather(table, ids), tf.gather_nd(table, points), table[ids[1]]

    table, ids = T((7, 5)).array(), np.array([1, 9, -2, 7], np.int32)
    rows, items, row = dr.function(read)(dr.shard(table, layout(spec, mesh)), ids)
    assert_holds(rows, table[[1, 6, 0, 6]])
    assert_holds(items, table[[1, 6, 0, 6], [4, 0, 4, 1]])
    assert_holds(row, table[6])


@pytest.mark.parametrize("spec", ["--", "y-", "xy"])
def test_an_index_out_of_range_writes_nothing_in_any_layout(tpu, mesh, spec):
    def write(table, ids):
        rows = tf.ones([4, 5])
        added = tf.tensor_scatter_nd_add(table, ids[:, None], rows)
        return added, table + tf.math.unsorted_segment_sum(rows, ids, 7)

    table, ids = T((7, 5)).array(), np.array([1, 9, -2, 7], np.int32)
    for result in dr.function(write)(dr.shard(table, layout(spec, mesh)), ids):
        assert_holds(result, table + (np.arange(7) == 1)[:, None].astype(np.float32))
