"""What every process of a cluster with four devices checks about data that is its own."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.cluster.checks import assert_holds, check, everyones, process
from tests.oracle import X4, XY, T, layout
from tests.varying import watching
from tf_dtensor_rewrite.layouts import devices
from tf_dtensor_rewrite.runtime.cluster.roll_call import cluster

Dataset = tf.data.Dataset


def refused():
    return pytest.raises(dr.MeshError, match=r"distribute_datasets_from_function or dr\.from_local")


def count():
    return len(devices.cluster_hosts())


def whole(value):
    return dr.relayout(value, value.layout.whole()).numpy()


def side_by_side(pipelines, axis=0):
    """The global batches that some pipelines' datasets make."""
    own = [list(dataset.as_numpy_iterator()) for dataset in pipelines]
    steps = [[each[i] for each in own if i < len(each)] for i in range(max(map(len, own)))]
    return [tf.nest.map_structure(lambda *x: np.concatenate(x, axis), *step) for step in steps]


def from_function(make, layouts):
    """The distributed dataset, and each pipeline's own."""
    contexts = []
    data = dr.distribute_datasets_from_function(lambda c: contexts.append(c) or make(c), layouts)
    total = contexts[0].num_input_pipelines
    return data, [make(tf.distribute.InputContext(total, i, total)) for i in range(total)]


@check
def parts_that_are_the_blocks_make_the_whole(folder):
    names = dr.Mesh(XY).devices
    for mesh in (dr.Mesh(XY), dr.Mesh(XY, names[::-1])):
        for spec in ("xy", "-x", "(yx)-", "--"):
            array, wanted = T((7, 5)).array(), layout(spec, mesh)
            boxes = [wanted.blocks(array.shape)[index] for index in mesh.local]
            own = [np.unique(np.r_[cuts]).astype(int) for cuts in zip(*boxes)]
            assert_holds(dr.from_local(array[np.ix_(*own)], wanted), array, 0)


@check
def parts_of_any_size_stand_side_by_side(folder):
    sizes = [5, 0, 1, 3][: count()]
    for dtype in ("float32", "string"):
        parts = [T((size, 2), dtype=dtype).array(i) for i, size in enumerate(sizes)]
        got = dr.from_local(tf.constant(parts[process()], dtype), layout("x-", dr.Mesh(X4)))
        assert_holds(got, tf.constant(np.concatenate(parts)).numpy(), 0)


@check
def parts_that_make_no_tensor_are_refused_everywhere(folder):
    rows = layout("x-", dr.Mesh(X4))
    for part, wanted, message in [
        (np.zeros([2, 2 + process()]), rows, "dimension 1"),
        (np.zeros([2, 2], "f" if process() else "i"), rows, "dtypes"),
        (np.zeros([2] if process() == 1 else [2, 2]), rows, "rank"),
        (np.full([2, 2], process()), rows.whole(), "same blocks"),
    ]:
        with pytest.raises(ValueError, match=message):
            dr.from_local(part, wanted)


@check
def pipelines_that_run_out_at_different_times_give_each_example_once(folder):
    mesh = dr.Mesh(XY)

    def make(context):
        first = 100 * context.input_pipeline_id
        numbers = Dataset.range(first, first + [5, 11, 0, 4][context.input_pipeline_id])
        return numbers.map(lambda n: {"x": tf.fill([3], n), "y": (n, tf.as_string(n))}).batch(4)

    for x, y, pipelines in [("xy", "x", 2), ("(xy)-", "-", count()), ("y-", "y", count() // 2)]:
        data, own = from_function(make, {"x": layout(x, mesh), "y": layout(y, mesh)})
        assert len(own) == pipelines and len(data) == len(side_by_side(own))
        for got, want in zip(data, side_by_side(own), strict=True):
            tf.nest.map_structure(lambda *pair: assert_holds(*pair, 0), got, want)


@check
def time_major_batches_stand_side_by_side_along_their_sharded_dimension(folder):
    def make(context):
        return Dataset.from_tensor_slices(T((2, 3, 4)).array(context.input_pipeline_id))

    data, own = from_function(make, layout("-x", dr.Mesh(X4)))
    assert data.element_spec.shape == (3, 4 * count())
    for got, want in zip(data, side_by_side(own, axis=1), strict=True):
        assert_holds(got, want, 0)


@check
def an_error_in_one_pipeline_is_raised_in_all(folder):
    def make(context):
        return Dataset.range(4).map(lambda n: n // (context.input_pipeline_id - 1)).batch(4)

    with pytest.raises(tf.errors.InvalidArgumentError, match="division by zero"):
        list(dr.distribute_datasets_from_function(make, layout("x", dr.Mesh(X4))))


@check
def a_checkpoint_keeps_every_pipelines_position(folder):
    def make(context):
        own = Dataset.range(12 * count()).shard(count(), context.input_pipeline_id)
        return own.shuffle(12).batch(4)

    data = dr.distribute_datasets_from_function(make, layout("x", dr.Mesh(X4)))
    weight, first, second = (
        dr.Variable(np.ones(4), layout("x", dr.Mesh(X4))),
        iter(data),
        iter(data),
    )
    seen = whole(next(first)).tolist()
    path = tf.train.Checkpoint(it=first, w=weight).write(folder / f"position-{count()}")
    tf.train.Checkpoint(it=second, w=weight).read(path).assert_consumed()
    seen += [n for batch in second for n in whole(batch).tolist()]
    assert sorted(seen) == list(range(12 * count()))


@check
def a_function_reads_pipelines_itself(folder):
    def make(context):
        own = Dataset.range(10 * context.input_pipeline_id + 3, output_type=tf.float32)
        return own.take(7).batch(4)

    data, own = from_function(make, layout("x", dr.Mesh(X4)))
    total, means = tf.Variable(0.0), [batch.mean() for batch in side_by_side(own)]

    @dr.function
    def steps(iterator, n):
        for _ in tf.range(n):
            total.assign_add(tf.reduce_mean(next(iterator)))

    @dr.function
    def epoch():
        for batch in data:
            total.assign_add(tf.reduce_mean(batch))

    with pytest.raises(tf.errors.OutOfRangeError):
        steps(iter(data), tf.constant(3))
    epoch()
    np.testing.assert_allclose(total, 2 * sum(means), 1e-6)

    @dr.function
    def each_mean(iterator):
        found = tf.TensorArray(tf.float32, 2)
        for i in tf.range(2):
            found = found.write(i, tf.reduce_mean(next(iterator)))
        return found.stack()

    assert_holds(each_mean(iter(data)), means)
    with pytest.raises(dr.UnsupportedError, match=r"plain tf\.function"):
        tf.function(lambda iterator: next(iterator))(iter(data))


@check
def data_that_differs_is_refused_unless_it_has_one_source(folder):
    rows, numbers = layout("x", dr.Mesh(X4)), Dataset.range(16)
    own, shared = folder / f"own-{process()}.txt", folder / f"shared-{count()}.txt"
    own.write_text("".join(f"{process()}{n}\n" for n in range(16)))
    if process() == 0:
        shared.write_text("".join(f"{n}\n" for n in range(16)))
    everyones(0)
    lines = tf.data.TextLineDataset([str(shared)]).map(lambda s: tf.strings.to_number(s, tf.int64))
    batches = dr.distribute_dataset(lines.shuffle(16).batch(8), rows)
    assert sorted(n for batch in batches for n in whole(batch)) == list(range(16))
    for dataset in [
        numbers.shard(count(), process()),
        numbers.shuffle(16).shard(count(), process()),
        numbers.take(8 + 4 * process()),
        Dataset.from_tensor_slices(np.arange(16) + process()).shuffle(16),
        Dataset.from_generator(lambda: np.arange(16) + process(), tf.int64, ()).shuffle(16),
        tf.data.TextLineDataset(str(own)).shuffle(16),
    ]:
        with refused():
            list(dr.distribute_dataset(dataset.batch(4), rows))
    with refused():
        list(dr.distribute_datasets_from_function(lambda _: dataset.batch(4), rows.whole()))
    for value in (np.arange(4) + process(), tf.fill([1 << 15], process()), [str(process())]):
        with refused():
            dr.shard(value, rows)


@check
def a_plain_iterator_in_a_function_must_give_all_the_same(folder):
    def optional(iterator):
        return iterator.get_next_as_optional().get_value()

    for read in (next, optional):
        total = dr.function(lambda it, read=read: tf.reduce_sum(read(it)), mesh=dr.Mesh(X4))
        assert int(total(iter(Dataset.range(4).batch(4)))) == 6
        with pytest.raises(tf.errors.InvalidArgumentError, match="from_function"):
            total(iter(Dataset.range(process(), 8).batch(4)))


@check
def replicas_do_not_diverge(folder):
    weight, rate = dr.Variable(np.zeros(2, "f"), layout("-", dr.Mesh(X4))), tf.Variable(1.0)
    for assign in (weight.assign, weight.assign_add):
        with refused():
            assign(tf.random.Generator.from_non_deterministic_state().normal([2]))
    assign = tf.function(weight.assign)
    with pytest.raises(tf.errors.InvalidArgumentError, match="from_local"):
        assign(tf.fill([2], float(process())))
    assign(tf.zeros(2))
    ones = dr.shard(tf.ones(2), weight.layout)
    with pytest.raises(dr.MeshError, match="assigning a variable"):
        weight.assign(ones) if process() == 0 else everyones(0)
    step = dr.function(lambda: weight.assign_sub(rate * tf.ones(2)))
    step()
    if process() == 0:
        rate.assign(0.5)
    step()
    assert everyones(weight.numpy()[0]) == [-1.5] * 4 and rate.numpy() == 0.5


@check
def notes_of_any_length_reach_all(folder):
    notes = cluster().meet("testing", "é" * 700 * process())
    assert notes == ["é" * 700 * index for index in range(count())]


@check
def batches_of_any_size_share_one_program(folder):
    def step(x, w):
        return tf.nn.softmax(tf.tanh(x @ w), 0), tf.reduce_sum(x[::-1] * x)

    def inputs(size):
        return [T((size, 3), "x-"), T((3, 4), "-y")]

    mesh, plain = dr.Mesh(XY), tf.function(step, [tf.TensorSpec([None, 3]), tf.TensorSpec([3, 4])])
    f = dr.function(plain)
    with watching() as made:
        for size in (8, 5, 1, 11):
            got = f(*(each.sharded(mesh) for each in inputs(size)))
            for mine, want in zip(got, plain(*(each.plain() for each in inputs(size)))):
                assert_holds(mine, want.numpy())
    assert made.counts == (1, 1)


@check
def ragged_and_sparse_batches_of_each_pipeline_stand_side_by_side(folder):
    def make(context):
        own = context.input_pipeline_id
        rows = Dataset.range(7 + 3 * own).map(lambda n: tf.range((n * 5 + own) % 4) + n)
        return rows.ragged_batch(3).map(lambda x: (x, x.row_lengths(), x.to_sparse()))

    mesh = dr.Mesh(XY)
    data, pipelines = from_function(make, tuple(layout(s, mesh) for s in ("x-", "x", "x-")))
    table = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(np.arange(9), np.arange(9) ** 2), -1
    )

    @tf.function(reduce_retracing=True)
    def step(ids, lengths, sparse):
        squares = ids.with_flat_values(table.lookup(ids.flat_values))
        return tf.reduce_sum(squares, 1) + lengths * tf.sparse.reduce_sum(sparse, 1)

    f, own = dr.function(step), list(map(list, pipelines))
    assert data.cardinality() == max(map(len, own))
    for index, batch in enumerate(data):
        ids = tf.concat([each[index][0] for each in own if index < len(each)], 0)
        assert_holds(batch[0].components[0], ids.flat_values.numpy())
        assert_holds(f(*batch), step(ids, ids.row_lengths(), ids.to_sparse()).numpy())
    assert index + 1 == data.cardinality()
