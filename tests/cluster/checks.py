"""What every process of a cluster with four devices checks. Each takes a shared folder."""

import os

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests import lookups
from tests.oracle import X4, XY, T, grad, layout
from tf_dtensor_rewrite.layouts import devices

CHECKS = {}


def check(fn):
    CHECKS[fn.__name__] = fn
    return fn


def process():
    return devices.cluster_hosts().index(devices.own_host())


def assert_holds(sharded, want, tol=1e-4):
    want, mesh = np.asarray(want), sharded.layout.mesh
    assert tuple(sharded.shape) == want.shape
    boxes = sharded.layout.blocks(want.shape)
    for shard, index in zip(sharded.shards, mesh.local, strict=True):
        assert shard.device == mesh.devices[index]
        if tol:
            np.testing.assert_allclose(shard, want[boxes[index]], tol, tol)
        else:
            np.testing.assert_array_equal(shard, want[boxes[index]])


def compare(fn, *inputs, mesh, tol=1e-4):
    sharded = dr.function(tf.function(fn), mesh=mesh)
    for seed in range(2):
        got = sharded(*[each.sharded(mesh, seed + i) for i, each in enumerate(inputs)])
        want = tf.function(fn)(*[each.plain(seed + i) for i, each in enumerate(inputs)])
        for pair in zip(tf.nest.flatten(got), tf.nest.flatten(want), strict=True):
            assert_holds(*pair, tol)


@check
def attention_over_a_sharded_sequence_fits_a_limit(folder):
    def layers(x):
        places = tf.range(x.shape[1])
        for _ in range(3):
            scores = tf.where(places[:, None] >= places, tf.matmul(x, x, transpose_b=True), -1e9)
            x = tf.tanh(tf.nn.softmax(scores) @ x)
        return x

    x, config = T((4, 256, 4), "-x-"), dr.Config(memory_limit=150_000)
    sharded = dr.function(grad(layers), config=config)
    assert_holds(*sharded(x.sharded(dr.Mesh(X4))), *grad(layers)(x.plain()))
    assert sharded.lower(x.sharded(dr.Mesh(X4))).recomputed


def everyones(value):
    """What each device's process has for a number."""
    spec = dr.TensorSpec([4], tf.float64, layout("x", dr.Mesh(X4)))
    own = dr.from_local(np.full(len(spec.layout.mesh.local), value, np.float64), spec.layout)
    return dr.relayout(own, spec.layout.whole()).numpy().tolist()


def halves():
    names = dr.Mesh(X4).devices
    return dr.Mesh({"x": 2}, names[:2], name="first"), dr.Mesh({"x": 2}, names[2:], name="second")


@check
def a_mesh_spans_all_processes(folder):
    count = len(devices.cluster_hosts())
    dr.initialize()
    assert len(dr.Mesh(XY).local) == 4 // count
    assert len(dr.Mesh({"x": count}).local) == 1
    assert dr.Mesh.from_string(dr.Mesh(XY).to_string()) == dr.Mesh(XY)
    with pytest.raises(dr.MeshError, match="not among"):
        dr.shard([1], dr.Layout([None], dr.Mesh({"x": 1}, ["/job:worker/task:9/device:CPU:0"])))


@check
def gradients_match_on_uneven_blocks(folder):
    def mlp(x, up, down):
        return tf.nn.softmax(tf.tanh(x @ up) @ down)

    compare(grad(mlp), T((5, 6), "x-"), T((6, 7), "-y"), T((7, 3), "y-"), mesh=dr.Mesh(XY))


@check
def fsdp_on_a_small_batch_gathers_weights_in_buckets(folder):
    def deep(x, *weights):
        for weight in weights:
            x = tf.tanh(x @ weight / 8)
        return x

    mesh, inputs = dr.Mesh(X4), [T((8, 32), "x-"), *[T((32, 32), "x-")] * 20]
    program = dr.function(grad(deep)).lower(*[each.sharded(mesh) for each in inputs])
    assert len(program.collectives) < 10
    compare(grad(deep), *inputs, mesh=mesh)


@check
def an_outer_tape_differentiates_a_call(folder):
    mesh, x, w = dr.Mesh(XY), T((5, 6), "x-"), T((6, 3), "--", variable=True)

    def gradient(fn, x, w):
        with tf.GradientTape() as tape:
            loss = fn(lambda x, w: tf.reduce_sum(tf.tanh(x @ w)))(x, w)
        return tape.gradient(loss, w)

    got = gradient(dr.function, x.sharded(mesh), w.sharded(mesh))
    np.testing.assert_allclose(got, gradient(tf.function, x.plain(), w.plain()), 1e-4, 1e-4)


@check
def reshards_keep_every_dtype_with_devices_in_any_order(folder):
    mesh = dr.Mesh(XY, [dr.Mesh(XY).devices[i] for i in (3, 0, 1, 2)])

    def reshard(*xs):
        return [dr.relayout(x, layout(s, mesh)) for x in xs for s in ("--", "yx", "-(yx)")]

    dtypes = "float32 bfloat16 int8 bool int32 complex128 string".split()
    compare(reshard, *[T((5, 3), "xy", dtype) for dtype in dtypes], mesh=mesh, tol=0)


@check
def large_collectives_are_cut_up_and_joined(folder):
    mesh = dr.Mesh({"x": 3}, dr.Mesh(X4).devices[:3])  # Processes may have unequal shares of it.
    want = np.arange(3 * 7_000_001, dtype=np.int32).reshape(3, -1)
    x = dr.shard(want, layout("x-", mesh))
    total, whole = dr.function(lambda x: tf.reduce_sum(x, 0))(x), dr.relayout(x, x.layout.whole())
    assert_holds(total, want.sum(0), tol=0)
    assert_holds(whole, want, tol=0)


@check
def slices_exchange_ranges(folder):
    def shift(x):
        return x[3:], x[::-1], tf.concat([x[7:], x[:2]], 0), tf.reshape(x, [5, 6])

    compare(shift, T((10, 3), "x-"), mesh=dr.Mesh(X4), tol=0)


@check
def shapes_that_only_the_run_knows_travel(folder):
    mesh = dr.Mesh(X4)

    def some(x, n):
        columns = x * tf.ones([8, 1])
        wide = tf.ones([1, n * 5]) * columns
        return tf.reduce_sum(wide, 0), dr.relayout(wide, layout("--", mesh)), wide[3:] > 0

    compare(some, T((8, 1), "x-"), T((), dtype="int32", high=40), mesh=mesh)


@check
def loops_and_branches_communicate(folder):
    def iterate(x, n):
        for i in tf.range(n + 2):
            for _ in tf.range(2):
                x = x / tf.sqrt(tf.reduce_sum(x * x))
            x = x[::-1] + x if i % 2 == 0 else x - tf.reduce_max(x)
        return x

    compare(iterate, T((7, 3), "x-"), T((), dtype="int32", high=3), mesh=dr.Mesh(X4))


@check
def values_cross_meshes_and_plain_variables_stay_in_step(folder):
    first, second = halves()
    count = tf.Variable(0.0)

    def stages(x, w):
        for _ in tf.range(tf.cast(tf.reduce_max(x) > 0, tf.int32) * 2):
            x = x * 2
            count.assign_add(tf.reduce_sum(x))
        if tf.reduce_max(x) > 0:
            count.assign_add(1.0)
        return dr.copy_to_mesh(x, layout("-x", second)) @ w + count

    x, w = T((5, 4), "x-"), T((4, 3), "x-")
    want, total = tf.function(stages)(x.plain(), w.plain()), count.numpy()
    count.assign(0)
    assert_holds(dr.function(stages)(x.sharded(first), w.sharded(second)), want)
    np.testing.assert_allclose(count, total, 1e-5)
    assert_holds(dr.copy_to_mesh(x.sharded(second), layout("-x", first)), x.array(), 0)


@check
def a_mesh_within_one_process_needs_no_other(folder):
    mesh = dr.Mesh({"x": 1}, devices.cluster_hosts()[-1:])
    double, x = dr.function(lambda x: x * 2), dr.shard([1.0, 2.0], layout("x", mesh))
    assert_holds(double(x), [2.0, 4.0])
    if mesh.local:
        assert double(x).numpy().tolist() == [2, 4]
    large = dr.function(lambda x: x[x > 1])(x)
    assert [shard.numpy().tolist() for shard in large.shards] == [[2]] * len(mesh.local)


@check
def what_runs_once_agrees_everywhere(folder):
    mesh, own = dr.Mesh(X4), tf.Variable(float(process()) + 5)
    generator = tf.random.Generator.from_non_deterministic_state()

    @dr.function(mesh=mesh)
    def draw():
        pid = tf.numpy_function(lambda: np.float32(os.getpid()), [], tf.float32)
        return tf.random.normal([]), generator.normal([]), pid, own.assign_add(1.0)

    first, second = ([float(value.numpy()) for value in draw()] for _ in range(2))
    assert first[0] != second[0] and first[1] != second[1] and (first[3], second[3]) == (6, 7)
    for value in [*first, *second, own.numpy()]:
        assert everyones(value) == [value] * 4


@check
def variables_start_alike(folder):
    mesh = dr.Mesh(XY)
    assert_holds(dr.Variable(np.arange(5) + process(), layout("y", mesh)), np.arange(5), 0)
    drawn = dr.Variable(lambda: tf.random.normal([4]), layout("-", mesh)).numpy()[0]
    assert everyones(drawn) == [drawn] * 4


@check
def reading_what_others_hold_is_refused_at_once(folder):
    x = T((8,), "x").sharded(dr.Mesh(X4))
    if process() == 0:
        with pytest.raises(dr.MeshError, match=r"holds \d of the 4 block"):
            x.numpy()
    np.testing.assert_array_equal(dr.copy_to_mesh(x, x.layout.whole()).numpy(), T((8,)).array())


@check
def different_programs_are_an_error(folder):
    x = dr.shard(np.ones(8, np.float32), layout("x", dr.Mesh(X4)))
    total, top = dr.function(tf.reduce_sum), dr.function(tf.reduce_max)
    for _ in ("when new", "when cached"):
        with pytest.raises(dr.MeshError, match="different programs"):
            (top if process() == 1 else total)(x)
        assert (float(total(x)), float(top(x))) == (8, 1)
    with pytest.raises(dr.MeshError, match="different programs"):
        dr.function(lambda x: x * float(process()))(x)
    with pytest.raises(dr.MeshError, match="plain tensors"):
        dr.function(tf.multiply)(x, tf.constant(float(process())))


@check
def an_error_on_one_device_is_raised_everywhere_and_the_next_call_works(folder):
    mesh = dr.Mesh(X4)
    calls = dr.Variable(0.0, layout("", mesh))

    @dr.function
    def share(x, y):
        calls.assign_add(1.0)
        quotient = x // y
        return tf.reduce_sum(quotient), quotient[::-1]

    x = dr.shard([8] * 4, layout("x", mesh))
    for _ in ("the first call", "a later one"):
        with pytest.raises(tf.errors.InvalidArgumentError, match="division by zero"):
            share(x, dr.shard([1, 1, 1, 0], x.layout))
        total, reversed_ = share(x, dr.shard([1, 2, 4, 8], x.layout))
        assert int(total) == 15
        assert_holds(reversed_, [1, 2, 4, 8], 0)
    assert len(set(everyones(calls.numpy()))) == 1


@check
def a_failure_in_one_process_updates_no_block_in_the_others(folder):
    rows = layout("x", dr.Mesh(X4))
    w = dr.Variable(np.zeros(8, np.float32), rows)
    good, bad = (dr.shard(np.array([1] * 7 + [last], np.int32), rows) for last in (1, 9))

    def update(ids):
        w.assign_add(tf.gather([0.0, 1.0], ids))

    def update_in_a_loop(ids):
        for i in tf.range(2):
            update(ids * i)

    for count, step in enumerate(map(dr.function, [update, update_in_a_loop])):
        with pytest.raises(tf.errors.InvalidArgumentError, match="9"):
            step(bad)
        step(good)
        assert_holds(w, np.full(8, count + 1.0), 0)

    @dr.function
    def check_after_update(ids):
        total = tf.zeros(8)
        for _ in tf.range(3):
            w.assign_add(tf.ones(8))
            total += tf.gather([0.0, 1.0], ids + tf.cast(w * 0, tf.int32))
        return total

    with pytest.raises(tf.errors.InvalidArgumentError, match="9"):
        check_after_update(bad)
    assert np.ptp(dr.copy_to_mesh(w, rows.whole()).numpy()) == 0


@check
def a_dataset_gives_each_example_once_an_epoch(folder):
    by_rows = layout("x", dr.Mesh(X4))
    for seed in (1, None):
        dataset = tf.data.Dataset.range(19).shuffle(19, seed=seed).batch(8)
        batches = dr.distribute_dataset(dataset, by_rows)
        for _ in range(2):
            seen = []
            for batch in batches:
                assert len(batch.shards) == len(by_rows.mesh.local)
                seen += dr.relayout(batch, by_rows.whole()).numpy().tolist()
            assert sorted(seen) == list(range(19))


@check
def all_write_one_ordinary_checkpoint(folder):
    mesh, (_, second) = dr.Mesh(XY), halves()
    inputs = [T((5, 3), "xy"), T((64, 64), "y-"), T((1, 2), "(xy)-"), T((5,), "x", "float16")]
    values = [each.array() for each in inputs] + [np.arange(3.0), np.float32(7)]
    layouts = [layout(each.spec, mesh) for each in inputs] + [layout("x", second)]
    variables = [*map(dr.Variable, values, layouts), tf.Variable(values[-1])]
    path = tf.train.Checkpoint(v=variables).save(folder / f"by-{len(mesh.local)}" / "c")
    files = tf.io.gfile.glob(f"{path}*")
    assert sum(map(os.path.getsize, files)) < 64 * 64 * 4 + 4000
    assert not any(map(os.path.isdir, files))
    plain = [tf.Variable(value * 0) for value in values]
    turned = [dr.Variable(v * 0, layout(["", "y", "yx"][v.ndim], mesh)) for v in values]
    for restored in (plain, turned):
        tf.train.Checkpoint(v=restored).restore(path).assert_consumed()
    for whole, sharded, value in zip(plain, turned, values):
        np.testing.assert_array_equal(whole, value)
        assert_holds(sharded, value, 0)
    with pytest.raises(dr.MeshError, match="saving"):
        tf.train.Checkpoint(v=variables).save(folder / f"own-{process()}" / "c")
    elsewhere = dr.Mesh({"x": 2}, [mesh.devices[0], mesh.devices[3]])
    path = tf.train.Checkpoint(v=dr.Variable([1, 2], layout("-", elsewhere))).write(folder / "one")
    assert tf.train.load_variable(path, "v/.ATTRIBUTES/VARIABLE_VALUE").tolist() == [1, 2]


@check
def all_write_one_saved_model_that_a_default_session_serves(folder):
    value, module = T((7, 3)).array(), tf.Module()
    module.table, module.bias = dr.Variable(value, layout("x-", dr.Mesh(X4))), tf.Variable(1.0)
    module.look_up = tf.function(
        lambda ids: tf.gather(module.table, ids) + module.bias,
        input_signature=[tf.TensorSpec([None], tf.int32)],
    )
    path = folder / f"served by {len(devices.cluster_hosts())}"
    tf.saved_model.save(module, str(path), module.look_up)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        loaded = tf.compat.v1.saved_model.load(session, ["serve"], str(path))
        call = loaded.signature_def["serving_default"]
        rows = session.run(call.outputs["output_0"].name, {call.inputs["ids"].name: [6, 0, 3]})
    np.testing.assert_array_equal(rows, value[[6, 0, 3]] + 1)


@check
def lookups_are_exact_under_skew_and_refuse_a_bad_id(folder):
    mesh, rows = dr.Mesh(X4), 100_001
    table = T((rows, 16), "x-", variable=True)
    got, want = table.sharded(mesh), table.plain()
    steps = [lookups.descent(lookups.plain), lookups.descent(lookups.masked)]
    for step, shape in zip(steps, [(2048,), (128, 20)]):
        sharded = dr.function(step)
        for skew in ("uniform", "one owner"):
            ids = lookups.ids(shape, "x-"[: len(shape)], skew, rows)
            assert_holds(sharded(got, ids.sharded(mesh)), step(want, ids.plain()))
        assert bool(sharded.lower(got, ids.sharded(mesh)).caveats) == (len(shape) == 1)
        ids.value[-1] = rows
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"{rows} is not in"):
            sharded(got, ids.sharded(mesh))
        assert_holds(got, want)
    np.testing.assert_allclose(tf.gather(got, [1, rows - 1]), tf.gather(want, [1, rows - 1]), 1e-4)
