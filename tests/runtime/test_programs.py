"""Which program a call gets, and how many are kept."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.keras.twins import LOSS, assert_same_use, twins
from tests.oracle import X4, T, assert_holds, layout
from tests.varying import watching
from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.runtime import general, programs

ROWS = tf.TensorSpec([None, 3])


def centred(x):
    return x - tf.reduce_mean(x, 0)


def call_with(f, sizes, spec="x-"):
    for size in sizes:
        x = T((size, 3), spec)
        assert_holds(f(x.sharded(dr.Mesh(X4))), centred(x.plain()))


def loaded(path):
    module = tf.Module()
    module.f = tf.function(centred, [ROWS])
    tf.saved_model.save(module, str(path))
    return tf.saved_model.load(str(path))


@pytest.mark.parametrize(
    ("make", "counts"),
    [
        (lambda path: tf.function(centred, [ROWS]), (1, 1)),
        (lambda path: tf.function(centred).get_concrete_function(ROWS), (1, 1)),
        (lambda path: loaded(path).f, (1, 1)),
        (lambda path: tf.function(centred, reduce_retracing=True), (2, 1)),
        (lambda path: centred, (6, 0)),
    ],
    ids=["signature", "concrete", "loaded", "reduce_retracing", "python"],
)
def test_one_trace_is_one_program(tmp_path, make, counts):
    with watching() as made:
        call_with(dr.function(make(tmp_path)), [8, 5, 1, 13, 2, 4, 5])
    assert made.counts == counts


def test_a_size_that_keeps_coming_back_is_specialised():
    f = dr.function(tf.function(centred, [ROWS]))
    with watching() as made:
        call_with(f, [8, *[5] * (programs.RECURRING - 1)])
        assert made.counts == (1, 1)
        call_with(f, [5, 6, 5])
        assert made.counts == (2, 1)


def test_asking_for_a_plan_sways_no_later_choice():
    """One process of a cluster may ask alone."""
    f = dr.function(tf.function(centred, [ROWS]))
    call_with(f, [8])
    assert "[5, 3]" in str(f.lower(T((5, 3), "x-").sharded(dr.Mesh(X4))))
    with watching() as made:
        call_with(f, [5])
    assert made.counts == (0, 1)


def test_large_tensors_get_a_program_of_their_own(monkeypatch):
    monkeypatch.setattr(general, "LARGE_BYTES", 10 * 3 * 4)
    with watching() as made:
        call_with(dr.function(tf.function(centred, [ROWS])), [8, 39, 7, 40])
    assert made.counts == (2, 1)


@pytest.mark.parametrize(
    "option", [{"memory_limit": 1e9}, {"microbatches": 2}, {"uneven": "error"}]
)
def test_options_that_need_static_sizes_get_them(option):
    with watching() as made:
        call_with(dr.function(tf.function(centred, [ROWS]), config=dr.Config(**option)), [8, 16])
    assert made.counts == (2, 0)


def test_code_that_needs_a_static_size_is_specialised():
    f = dr.function(tf.function(lambda x: centred(x + 0 * x.shape[0]), reduce_retracing=True))
    with pytest.raises(TypeError):  # As in tf.function, which the user has asked to relax.
        call_with(f, [8, 5])
    own = dr.Function(lambda x: centred(x + 0 * x.shape[0]), any_size=True)
    with watching(must_generalise=False) as made:
        call_with(own, [8, 5, 6, 7])
    assert made.counts == (4, 0)


def test_a_tape_around_the_call_gets_its_gradient():
    f, x = dr.function(tf.function(centred, [ROWS])), T((6, 3), "x-")
    call_with(f, [8, 5])
    sharded, plain = x.sharded(dr.Mesh(X4)), x.plain()
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([sharded, plain])
        got, want = tf.reduce_sum(tf.sin(f(sharded))), tf.reduce_sum(tf.sin(centred(plain)))
    assert_holds(tape.gradient(got, sharded), tape.gradient(want, plain))


def test_a_full_cache_frees_the_program_and_the_trace_that_were_used_longest_ago(monkeypatch):
    monkeypatch.setattr(programs, "CAPACITY", 8)
    graphs, registered, add = [], [], tf_private.add_function

    def fn(x):
        graphs.append(weakref.ref(x.graph))
        return centred(x)

    monkeypatch.setattr(
        tf_private,
        "add_function",
        lambda proto: registered.append(proto.signature.name) or add(proto),
    )
    f = dr.function(fn)
    with watching() as made:
        for size in range(2, 22):
            call_with(f, [1, size])
    assert made.counts == (21, 0)
    del made
    for _ in range(4):  # A trace that is freed lets go of those that it calls.
        gc.collect()
    assert sum(map(tf_private.has_function, registered)) == 8
    assert sum(graph() is not None for graph in graphs) <= 9


def test_resharding_has_one_program_for_all_sizes():
    mesh = dr.Mesh({"x": 2, "y": 3})
    with watching() as made:
        for size in (9, 4, 7, 1, 12):
            x = T((size, 5), "x-")
            assert_holds(dr.relayout(x.sharded(mesh), layout("(xy)-", mesh)), x.array(), 0)
    assert made.counts == (2, 1)


def attention():
    tokens = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(11, 8)(tokens)
    x = keras.layers.MultiHeadAttention(2, 4, dropout=0.2)(x, x, use_causal_mask=True)
    x = keras.layers.Dense(6, "tanh", name="up")(x)
    return keras.Model(tokens, keras.layers.Dense(11, name="down")(x))


def test_keras_trains_on_batches_of_any_size_and_length_without_gathering_them():
    def train(model):
        model.compile("sgd", LOSS, jit_compile=False)
        shapes = [(4, 5), (6, 3), (5, 9), (1, 2), (7, 4)]
        batches = [np.random.default_rng(shape).integers(0, 11, shape) for shape in shapes]
        return [model.train_on_batch(x, x[:, ::-1]) for x in batches]

    models = twins(attention)
    with watching() as made:
        assert_same_use(models, train)
    assert made.counts == (2, 1)
    gathers = [node for node in made.general[0].walk() if node.op == "DTensorAllGather"]
    assert {node.origin.op for node in gathers} <= {"ResourceScatterSub"}
