import pathlib
import re

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from examples import ring_matmul
from tests.oracle import T, assert_holds, grad, kinds, layout
from tests.per_device import CASES, agree, by_block, with_gradients
from tf_dtensor_rewrite import collectives as c

MESH = dr.Mesh({"x": 2, "y": 2})
ROWS, WHOLE, SCALAR = (layout(text, MESH) for text in ("x-", "--", ""))
X, W = T((8, 4), "x-"), T((4, 4), "y-", variable=True)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    CASES[name].check(MESH)


@pytest.mark.slow
@pytest.mark.parametrize("axes", [{"x": 2, "y": 4}, {"y": 4, "x": 1}, {"x": 2, "y": 2}])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_on_other_meshes_and_back_ends(name, axes, config):
    CASES[name].check(dr.Mesh(axes), config)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_check_agrees_with_every_case(name):
    case = CASES[name]
    dr.check(with_gradients(case.on(MESH)), *(T(shape).sharded(MESH) for shape in case.shapes))


def test_tensor_parallelism_takes_one_sum_each_way():
    program = CASES["megatron"].check(MESH)
    activations = [each for each in program.collectives if each.axes == ("y",)]
    assert [(each.kind, each.shape) for each in activations] == [("all_reduce", (8, 8))] * 2


def test_the_plan_counts_bytes_flops_and_memory():
    mesh = dr.Mesh.abstract({"x": 64})
    rows, whole = layout("x-", mesh), layout("--", mesh)
    specs = dr.TensorSpec([1024, 256], tf.float32, rows), dr.TensorSpec([256, 512], "float32", rows)
    by_hand = dr.per_device(lambda x, w: x @ c.all_gather(w, "x"), rows, rows)
    program = dr.function(by_hand).lower(*specs)
    automatic = dr.function(lambda x, w: x @ dr.relayout(w, whole)).lower(*specs)
    (gather,) = program.collectives
    assert (gather.kind, gather.bytes) == ("all_gather", 63 * 4 * 512 * 4)
    assert "test_per_device.py" in gather.source
    assert program.flops_per_device == automatic.flops_per_device == 2 * 16 * 256 * 512
    assert program.peak_bytes_per_device == automatic.peak_bytes_per_device


def test_closed_over_variables_and_tensors_get_the_sum_of_all_gradients(config):
    plain = tf.Variable(T((4,)).array())
    sharded, captured = T((4, 4), "y-").sharded(MESH, 5), T((4, 4)).plain(5)

    def step(wrap, table):
        def run(x, w, scale):
            with tf.GradientTape() as tape:
                tape.watch(scale)
                y = wrap(lambda block: tf.tanh(block @ w + plain) @ table * scale)(x)
                loss = tf.reduce_sum(y * y) + tf.reduce_sum(w * w)
            dw, *others = tape.gradient(loss, [w, plain, scale])
            w.assign_sub(dw)
            return loss, others

        return run

    by_hand = step(lambda body: dr.per_device(body, ROWS, ROWS), sharded)
    agree(by_hand, step(lambda body: body, captured), X, W, T(()), mesh=MESH, config=config)


def test_a_device_looks_up_its_own_ids_in_a_closed_over_table():
    def step(wrap):
        def run(ids, table):
            with tf.GradientTape() as tape:
                rows = wrap(lambda own: tf.reduce_sum(tf.gather(table, own), 1))(ids)
                loss = tf.reduce_sum(tf.sin(rows))
            return rows, tf.convert_to_tensor(tape.gradient(loss, table))

        return run

    inputs = T((8, 3), "x-", "int32"), T((8, 4), "y-", variable=True)
    agree(step(lambda f: dr.per_device(f, ROWS, ROWS)), step(lambda f: f), *inputs, mesh=MESH)


def test_a_branch_of_each_devices_own_may_read_variables_and_its_place():
    def body(place, x, w):
        return tf.cond(tf.equal(place(), 0), lambda: x @ w, lambda: x * tf.cast(place(), x.dtype))

    def by_hand(x, w):
        return dr.per_device(lambda x: body(lambda: c.axis_index("x"), x, w), ROWS, ROWS)(x)

    plain = by_block(lambda place, x, w: body(lambda: place, x, w))
    agree(with_gradients(by_hand), with_gradients(lambda *a: plain(MESH, *a)), X, W, mesh=MESH)


def test_a_tape_inside_gives_the_devices_own_gradient():
    def by_hand(x, w):
        def body(x):
            (own,) = grad(lambda w: x @ w)(w)
            w.assign_sub(c.all_reduce(own, "x"))

        dr.per_device(body, ROWS, None)(x)
        return w + 0

    def plain(x, w):
        return w.assign_sub(grad(lambda w: x @ w)(w)[0]) + 0

    agree(by_hand, plain, X, W, mesh=MESH)


def test_a_custom_gradient_may_call_collectives():
    @tf.custom_gradient
    def averaged_backwards(x):
        return x, lambda dy: c.all_reduce(dy, "x", "mean")

    def plain(x):
        return [tf.tile(tf.reduce_mean(tf.reshape(2 * x, [2, 4, 4]), 0), [2, 1])]

    agree(grad(dr.per_device(averaged_backwards, ROWS, ROWS)), plain, X, mesh=MESH)


def test_second_derivatives():
    case = CASES["gather and use"]
    inputs = T((8, 4), "x-"), T((4, 4), "-x")
    small = lambda fn: lambda x, w: fn(x / 4, w / 4)  # noqa: E731
    agree(grad(grad(small(case.on(MESH)))), grad(grad(small(tf.matmul))), *inputs, mesh=MESH)


def centred(x):
    return tf.tanh(x - c.all_reduce(tf.reduce_mean(x, 0), "x", "mean"))


def plain_centred(x):
    return tf.tanh(x - tf.reduce_mean(x, 0))


CENTRED = dr.per_device(centred, ROWS, ROWS)


def in_a_loop(f):
    step = lambda i, x: (i + 1, f(x) * 2)  # noqa: E731
    return lambda x: tf.while_loop(lambda i, _: i < 3, step, (0, x))[1]


def in_a_branch(sign):
    def wrap(f):
        return lambda x: tf.cond(sign * tf.reduce_max(x) > 0, lambda: f(x), lambda: tf.sin(x * x))

    return wrap


def in_a_map(f):
    return lambda x: tf.map_fn(lambda row: f(tf.reshape(row, [2, 2])), x)


@pytest.mark.parametrize("wrap", [in_a_loop, in_a_branch(1), in_a_branch(-1), in_a_map])
def test_gradients_through_control_flow_around_the_call(wrap):
    agree(with_gradients(wrap(CENTRED)), with_gradients(wrap(plain_centred)), X, mesh=MESH)


def test_nests_of_arguments_and_results():
    def body(batch, weights, power):
        y = (batch["x"] @ weights[0] + weights[1]) ** power
        return {"y": y, "totals": c.all_reduce([tf.reduce_sum(y), tf.reduce_sum(batch["z"])], "x")}

    layouts = (ROWS, [WHOLE, layout("-", MESH)], None)
    f = dr.per_device(body, layouts, {"y": ROWS, "totals": SCALAR})
    x, w, b = (T(shape).array() for shape in [(8, 4), (4, 4), (4,)])
    got, y = f({"z": 2 * x, "x": x}, (w, b), 2), (x @ w + b) ** 2
    assert got["y"].layout == ROWS
    for each, want in zip(tf.nest.flatten(got), [y.sum(), 2 * x.sum(), y], strict=True):
        assert_holds(each, want)


def test_a_call_outside_partitions_itself_and_is_differentiable():
    x = X.plain()
    assert_holds(CENTRED(X.sharded(MESH)), plain_centred(x))
    np.testing.assert_allclose(grad(CENTRED)(x)[0], grad(plain_centred)(x)[0], atol=1e-5)


def test_one_tf_function_serves_several_meshes():
    total = tf.function(lambda x: c.all_reduce(x, "x"))
    for count in (2, 4):
        vector = layout("x", dr.Mesh({"x": count}))
        assert_holds(
            dr.per_device(total, vector, vector)(np.ones(count)), np.full(count, count * 1.0)
        )


def test_every_batch_size_that_divides():
    f = dr.function(tf.function(CENTRED, input_signature=[tf.TensorSpec([None, 4])]))
    for size in (2, 4, 6):
        x = T((size, 4), "x-")
        assert_holds(f(x.sharded(MESH)), plain_centred(x.plain()))
    with pytest.raises(dr.LayoutError, match=r"test_per_device.py.*\[5, 4\] does not divide"):
        f(T((5, 4), "x-").sharded(MESH))


@pytest.mark.parametrize("seed", [None, 1])
def test_each_device_draws_its_own_numbers(seed, config):
    tf.random.set_seed(seed)
    blocks = layout("(xy)", MESH)
    draw = dr.function(dr.per_device(lambda: tf.random.normal([4]), (), blocks), config=config)
    assert len({*draw().numpy(), *draw().numpy()}) == 32


def test_python_and_checks_run_on_each_device():
    def body(x):
        tf.debugging.assert_less(x, 3.5, "too large")
        return tf.ensure_shape(tf.numpy_function(np.flip, [x], x.dtype), x.shape)

    blocks = layout("(xy)", MESH)
    f, x = dr.per_device(body, blocks, blocks), np.arange(8, dtype=np.float32)
    assert_holds(f(x / 4), x.reshape(4, 2)[:, ::-1].ravel() / 4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        f(x)


def two_layers(middle):
    def step(x, v, w):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.tanh(middle(tf.tanh(x @ v))) @ w))
        for variable, gradient in zip((v, w), tape.gradient(loss, [v, w])):
            variable.assign_sub(gradient)
        return loss

    return step


def test_microbatches_around_the_call():
    config = dr.Config(microbatches=2)
    program = agree(
        two_layers(CENTRED), two_layers(plain_centred), X, W, W, mesh=MESH, config=config
    )
    assert program.microbatches.count == 2


def test_a_memory_limit_recomputes_the_body():
    def deep(f):
        def run(x):
            for _ in range(8):
                x = f(x)
            return x

        return grad(run)

    x = T((64, 64), "x-")
    by_hand = deep(dr.per_device(lambda x: tf.sin(centred(x)), ROWS, ROWS))
    limit = 0.8 * dr.function(by_hand).lower(x.sharded(MESH)).peak_bytes_per_device
    plain, config = deep(lambda x: tf.sin(plain_centred(x))), dr.Config(memory_limit=limit)
    program = agree(by_hand, plain, x, mesh=MESH, config=config)
    assert program.recomputed and program.peak_bytes_per_device <= limit
    assert any("/recomputed/" in node.name for node in program.graph_def.node)


def test_the_search_lays_out_what_is_around_the_call():
    def model(middle):
        return lambda x, w: with_gradients(in_a_loop(middle))(x @ w)

    x, w = T((64, 32)).array(), T((32, 32)).array() / 8
    layouts = dr.auto_layouts(model(CENTRED), x, w, mesh=MESH)
    got = dr.function(model(CENTRED))(*map(dr.shard, (x, w), layouts))
    for each, want in zip(*map(tf.nest.flatten, (got, model(plain_centred)(tf.constant(x), w)))):
        assert_holds(each, want)


def test_check_passes_and_finds_a_fault_after_the_call(monkeypatch):
    dr.check(with_gradients(in_a_loop(CENTRED)), X.sharded(MESH))
    monkeypatch.setitem(dr.rules.RULES, "Cumsum", dr.Rule("ab->ab"))
    with pytest.raises(dr.Mismatch, match="first op that diverges is Cumsum"):
        dr.check(lambda x: tf.cumsum(CENTRED(x)), X.sharded(MESH))


def test_results_that_are_equal_by_construction_can_be_vouched_for():
    def body(x):
        return x + c.permute(x, "x", [(0, 1), (1, 0)])

    by_hand = dr.per_device(body, ROWS, WHOLE, check_replicas=False)
    plain = with_gradients(lambda x: x[:4] + x[4:])
    assert "exchange" in kinds(agree(with_gradients(by_hand), plain, X, mesh=MESH))


def diverging(x):
    return tf.cond(x[0, 0] > 0, lambda: c.all_reduce(x, "x"), lambda: x)


@pytest.mark.parametrize(
    ("body", "out", "message"),
    [
        (tf.sin, WHOLE, r"test_per_device.py.* may differ .* along \['x'\]"),
        (lambda x: x + tf.random.normal([]), ROWS, r"may differ .* along \['y'\]"),
        (in_a_loop(lambda x: c.permute(x, "y", [(0, 1)])), ROWS, r"may differ .* along \['y'\]"),
        (lambda x: c.all_reduce(x, "z"), ROWS, "Unknown axis 'z' in all_reduce"),
        (lambda x: c.all_reduce(x, ("x", "x")), ROWS, "names an axis twice"),
        (lambda x: c.all_reduce(x, "x", "median"), ROWS, "one of"),
        (lambda x: c.all_reduce(x, "x", "any"), ROWS, "cannot take the 'any' of float32"),
        (lambda x: c.all_gather(x, "x", 2), ROWS, "has no dimension 2"),
        (lambda x: c.reduce_scatter(x[:3], "x"), ROWS, r"\[3, 4\] does not divide evenly"),
        (lambda x: c.permute(x, "x", [(0, 1), (1, 1)]), ROWS, "Each destination"),
        (lambda x: c.permute(x, "x", [(2, 1)]), ROWS, "Each source"),
        (lambda x: c.all_gather(x[x > 0], "x")[None], WHOLE, "need every size"),
        (diverging, ROWS, "condition may differ between devices"),
        (lambda x: dr.relayout(x, ROWS), ROWS, "asks for a layout inside per_device"),
        (tf.random.shuffle, ROWS, "stateless form"),
        (CENTRED, ROWS, "inside per_device"),
        (lambda x: x[0], ROWS, "the result of per_device has rank 1"),
        (lambda x: x, (ROWS, ROWS), "do not match its result"),
        (lambda x: x, None, "has no layout"),
        (lambda x: x, layout("x-", dr.Mesh({"x": 2})), "must name one mesh"),
    ],
)
def test_refusals(body, out, message):
    with pytest.raises(ValueError, match=message):
        dr.per_device(body, ROWS, out)(X.array())


def test_a_device_cannot_write_its_own_value_to_a_variable():
    w = W.sharded(MESH)
    with pytest.raises(dr.UnsupportedError, match="changes a variable inside per_device"):
        dr.per_device(lambda x: w.assign(x), ROWS, WHOLE)(X.array())
    assert_holds(w, W.array())


def test_a_result_is_checked_even_if_only_its_gradient_is_returned():
    def gradient(x):
        return tf.gradients(dr.per_device(tf.sin, ROWS, WHOLE)(x), x)

    with pytest.raises(dr.LayoutError, match="may differ"):
        dr.function(gradient)(X.sharded(MESH))


def test_a_collective_outside_is_refused():
    for call in (lambda f: f, dr.function):
        with pytest.raises(dr.UnsupportedError, match=r"all_reduce was called outside dr\.per_"):
            call(lambda x: c.all_reduce(x, "x"))(X.sharded(MESH))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_case_in_a_plain_tf_function(name):
    case = CASES[name]
    arguments = [each.plain() for each in case.inputs]
    got = tf.function(case.on(MESH), autograph=False)(*arguments)
    np.testing.assert_allclose(got, case.plain(MESH, *arguments), rtol=1e-4, atol=1e-4)


def test_a_saved_model_holds_the_call_in_stock_ops(tmp_path):
    module = tf.Module()
    module.w = W.sharded(MESH)
    layer = dr.per_device(lambda x: {"y": in_a_loop(centred)(x @ module.w)}, ROWS, ROWS)
    module.serve = tf.function(layer, input_signature=[tf.TensorSpec([None, 4])])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    for x in (T((2, 4)).plain(), T((6, 4)).plain()):
        want = in_a_loop(plain_centred)(x @ W.array())
        np.testing.assert_allclose(loaded.serve(x)["y"], want, atol=1e-4)


@pytest.mark.parametrize("gradient", [grad(CENTRED), lambda x: tf.gradients(CENTRED(x), x)])
def test_a_plain_tf_function_refuses_the_gradient(gradient):
    with pytest.raises((dr.UnsupportedError, LookupError), match="only when partitioned"):
        tf.function(gradient, autograph=False)(X.plain())


def test_the_ring_example(capsys):
    ring_matmul.main()
    assert "3 x exchange over ring" in capsys.readouterr().out


def test_the_example_of_the_manual(capsys):
    page = (pathlib.Path(__file__).parents[2] / "docs" / "per_device.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(code.replace("dr.configure_cpu_devices(4)", ""), names)
    assert_holds(names["y"], np.full([8, 16], 16 * 64, np.float32))
    assert "1 x all_reduce over model" in capsys.readouterr().out


def test_sums_of_copies_and_moves_keep_narrow_dtypes(config):
    x = np.arange(100, 108, dtype=np.int8).reshape(4, 2)
    body = lambda x: (c.all_reduce(x, ("x", "y")), c.permute(x > 101, "x", [(0, 1)]))  # noqa: E731
    total, moved = dr.function(dr.per_device(body, ROWS, (WHOLE, ROWS)), config=config)(x)
    assert_holds(total, (x[:2] + x[2:]) * np.int8(2))
    assert_holds(moved, np.concatenate([np.zeros([2, 2], bool), x[:2] > 101]))


@pytest.mark.slow
def test_a_keras_layer_is_built_trained_and_exported(tmp_path):
    import keras

    def model(wrap):
        class Layer(keras.layers.Dense):
            def call(self, x):
                return wrap(super().call)(x)

        net = keras.Sequential([keras.Input([4]), keras.layers.Dense(4), Layer(4, name="own")])
        net.compile("sgd", "mse")
        return net

    by_hand = model(lambda f: dr.per_device(lambda x: centred(f(x)), ROWS, ROWS))
    plain, x = model(lambda f: lambda x: plain_centred(f(x))), T((20, 4)).array()
    by_hand.set_weights(plain.get_weights())
    dr.keras.distribute(by_hand, MESH, {"own/kernel": [None, "y"]}, batch_axis="x")
    for net in (by_hand, plain):
        net.fit(x, x, batch_size=8, shuffle=False, verbose=0)
    by_hand.export(str(tmp_path), verbose=False)
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.serve(x), plain(x), atol=1e-5)


def test_a_sparse_lookup_of_each_devices_own_ids():
    def bags(ids, table):
        sparse = tf.sparse.from_dense(tf.concat([ids, tf.ones_like(ids[:, :1])], 1))
        return tf.ensure_shape(
            tf.nn.embedding_lookup_sparse(table, sparse, None), [ids.shape[0], 4]
        )

    def step(wrap):
        def run(ids, table):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(wrap(lambda own: bags(own, table))(ids)))
            table.assign_sub(tf.convert_to_tensor(tape.gradient(loss, table)))
            return loss

        return run

    inputs = T((8, 3), "x-", "int64", high=3), T((8, 4), "x-", variable=True)
    agree(step(lambda f: dr.per_device(f, ROWS, ROWS)), step(lambda f: f), *inputs, mesh=MESH)
