import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import XY, T, assert_holds, layout
from tf_dtensor_rewrite.runtime import blocks

KEY = "v/.ATTRIBUTES/VARIABLE_VALUE"
SPECS = ["xy", "(yx)-", "-x", "--", None]
DTYPES = """float16 bfloat16 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool
    complex64 complex128 string""".split()


def variable(value, spec, mesh=None):
    return dr.Variable(value, layout(spec, mesh or dr.Mesh(XY))) if spec else tf.Variable(value)


def assert_equal(v, want):
    if isinstance(v, dr.Variable):
        assert_holds(v, tf.constant(want), 0)
    np.testing.assert_array_equal(v.numpy(), want)


@pytest.mark.parametrize("shape", [(4, 4), (5, 3), (1, 1), (0, 3)])
@pytest.mark.parametrize("saved", SPECS)
def test_restores_onto_any_mesh_and_layout(tmp_path, saved, shape):
    value = T(shape).array()
    path = tf.train.Checkpoint(v=variable(value, saved)).save(tmp_path / "c")
    np.testing.assert_array_equal(tf.train.load_variable(path, KEY), value)
    for spec in SPECS:
        v = variable(value * 0, spec, dr.Mesh({"x": 3, "y": 2}))
        tf.train.Checkpoint(v=v).restore(path).assert_consumed()
        assert_equal(v, value)


@pytest.mark.parametrize("dtype", DTYPES)
def test_keeps_every_dtype(tmp_path, dtype):
    value, other = T((5, 3), dtype=dtype).array(), T((5, 3), dtype=dtype).array(1)
    path = tf.train.Checkpoint(v=variable(value, "xy")).write(tmp_path / "c")
    for v in (variable(other, "-y"), variable(other, None)):
        tf.train.Checkpoint(v=v).read(path).assert_consumed()
        assert_equal(v, value)


def test_writes_each_block_once_and_never_joins_them(tmp_path, monkeypatch):
    v = variable(T((256, 256)).array(), "x-")
    monkeypatch.delattr(blocks, "join")
    checkpoint = tf.train.Checkpoint(v=v)
    checkpoint.read(checkpoint.write(tmp_path / "c"))
    assert 0 < sum(file.stat().st_size for file in tmp_path.iterdir()) - 256 * 256 * 4 < 2000


def test_restores_a_variable_that_is_made_later(tmp_path):
    value = T((5, 3)).array()
    path = tf.train.Checkpoint(v=variable(value, "xy")).save(tmp_path / "c")
    checkpoint = tf.train.Checkpoint()
    status = checkpoint.restore(path)

    @dr.function(mesh=dr.Mesh(XY))
    def first_call():
        if not hasattr(checkpoint, "v"):
            checkpoint.v = variable(lambda: tf.zeros([5, 3]), "y-")
        return checkpoint.v + 0

    assert_holds(first_call(), value, 0)
    status.assert_consumed()


@pytest.mark.parametrize("spec", ["xy", "--"])
@pytest.mark.parametrize("shape", [(4, 6), (4, 2)])
def test_refuses_another_shape(tmp_path, spec, shape):
    path = tf.train.Checkpoint(v=tf.Variable(tf.ones(shape))).save(tmp_path / "c")
    v = variable(tf.zeros([4, 4]), spec)
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=r"[Ss]hape"):
        tf.train.Checkpoint(v=v).restore(path)
    assert_equal(v, np.zeros((4, 4), np.float32))


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_manager_keeps_the_latest(tmp_path, asynchronous):
    v = variable(tf.zeros([5, 3]), "xy")
    options = tf.train.CheckpointOptions(enable_async=asynchronous)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(v=v), tmp_path, max_to_keep=2)
    for _ in range(3):
        v.assign_add(tf.ones([5, 3]))
        manager.save(options=options)
    v.assign_add(tf.ones([5, 3]))
    manager.sync()
    assert [tf.train.load_variable(path, KEY).mean() for path in manager.checkpoints] == [2, 3]


def test_is_written_from_a_plain_function(tmp_path):
    value = T((5, 3)).array()
    checkpoint = tf.train.Checkpoint(v=variable(value, "xy"))
    tf.function(lambda: checkpoint.write(str(tmp_path / "c")))()
    np.testing.assert_array_equal(tf.train.load_variable(str(tmp_path / "c"), KEY), value)
