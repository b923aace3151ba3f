"""Stateless numbers are the unsharded ones, made block by block; stateful ones differ by block."""

import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, XY, T, assert_holds, compare, layout
from tf_dtensor_rewrite.rules import random_blocks

SEED = T((2,), dtype="int32", value=[3, 11])
DRAWS = (
    tf.random.stateless_uniform,
    tf.random.stateless_normal,
    tf.random.stateless_truncated_normal,
)


def drawn_sizes(program):
    """How many numbers each generator in the rewritten graph makes."""
    nodes = {node.name: node for node in program.graph_def.node}
    draws = [node for node in nodes.values() if node.op == "StatelessRandomUniformV2"]
    return [int(tf.make_ndarray(nodes[n.input[0]].attr["value"].tensor).prod()) for n in draws]


@pytest.mark.parametrize(
    ("shape", "spec", "dtype"),
    [
        ((7, 3), "(xy)-", tf.float32),
        ((5, 7), "yx", tf.float64),
        ((40, 3, 5), "x-y", tf.float32),
        ((1, 3), "xy", tf.float16),
        ((3, 6), "-x", tf.bfloat16),
    ],
)
def test_stateless_numbers_are_exactly_the_unsharded_ones(shape, spec, dtype):
    def draw(seed):
        return [make(shape, seed, dtype=dtype) for make in DRAWS]

    program = compare(
        draw, SEED, mesh=XY, out=",".join([spec] * 3), tol=0, config=dr.Config(fuse=False)
    )
    assert not program.collectives


@pytest.mark.parametrize(("spec", "calls"), [("x--", 1), ("-x-", 8)])
def test_dropout_makes_only_its_own_block(spec, calls):
    def dropout(x, seed):
        return tf.nn.experimental.stateless_dropout(x, 0.5, seed)

    program = compare(dropout, T((8, 64, 32), spec), SEED, tol=0)
    assert drawn_sizes(program) == [8 * 64 * 32 // 4 // calls] * calls * 4
    assert not program.collectives


def test_an_initial_value_sharded_by_columns_is_never_made_whole():
    def draw(seed):
        return tf.random.stateless_uniform([2048, 2048], seed)

    program = compare(draw, SEED, out="-x", tol=0)
    assert max(drawn_sizes(program)) == 2048 * 2048 // 4


def test_a_generator_continues_its_stream_across_a_carry_of_the_counter(config):
    plain, placed = (tf.random.Generator.from_state([-3, 5, 7], "philox") for _ in range(2))
    mesh = dr.Mesh(X4)
    draw = dr.function(
        lambda: dr.relayout(placed.normal([14, 3]), layout("x-", mesh)), mesh=mesh, config=config
    )
    for _ in range(2):
        assert_holds(draw(), plain.normal([14, 3]), tol=0)
    np.testing.assert_array_equal(placed.state, plain.state)


@pytest.mark.parametrize("spec", ["x-", "--"])
def test_stateful_replicas_agree_while_blocks_and_calls_differ(spec, config):
    mesh = dr.Mesh(XY)
    draw = dr.function(
        lambda: dr.relayout(tf.random.uniform([8, 16]), layout(spec, mesh)),
        mesh=mesh,
        config=config,
    )
    first, second = draw(), draw()
    assert_holds(first, first.numpy(), tol=0)
    assert len(np.unique([first.numpy(), second.numpy()])) >= 2 * 8 * 16 - 2


def test_a_large_seeded_draw_is_repeatable_and_made_in_blocks():
    mesh = dr.Mesh(X4)

    def fresh():
        def draw():
            return dr.relayout(tf.random.uniform([512, 256], seed=5), layout("-x", mesh))

        return dr.function(draw, mesh=mesh)

    np.testing.assert_array_equal(fresh()().numpy(), fresh()().numpy())
    assert drawn_sizes(fresh().lower()) == [512 * 256 // 4] * 4


def test_a_small_seeded_draw_gives_tensorflows_own_numbers():
    compare(lambda x: x + tf.random.normal([7, 3], seed=5), T((7, 3), "x-"))


@pytest.mark.parametrize("spec", ["x-", "-x"])
@pytest.mark.parametrize("seed", [None, (1, 2)])
def test_no_device_holds_the_whole_of_a_large_initial_value(spec, seed):
    mesh, shape = dr.Mesh.abstract({"x": 16}), (8192, 8192)

    def initial():
        numbers = tf.random.stateless_normal(shape, seed) if seed else tf.random.normal(shape)
        return dr.relayout(numbers * 0.02, layout(spec, mesh))

    assert dr.function(initial, mesh=mesh).lower().peak_bytes_per_device < 8192 * 8192 * 4 / 4


@pytest.mark.parametrize(
    ("shape", "spec"), [((41, 3, 5), "x-y"), ((3, 19, 7), "y-x"), ((2, 3, 11, 5), "-x-y")]
)
def test_chunks_of_rows_join_up_into_the_unsharded_numbers(shape, spec, monkeypatch):
    monkeypatch.setattr("tf_dtensor_rewrite.rules.random_blocks.CHUNK", 1)
    compare(
        lambda seed: tf.random.stateless_truncated_normal(shape, seed),
        SEED,
        mesh={"x": 3, "y": 2},
        out=spec,
        tol=0,
    )


@pytest.mark.parametrize(
    ("shape", "spec", "dtype"),
    [
        ((2, 9, 5, 32), "---(xy)", tf.float32),
        ((37, 11, 9), "-xy", tf.bfloat16),
        ((41, 7, 3), "-(yx)-", tf.float16),
    ],
)
def test_numbers_computed_from_their_positions_are_the_kernels(shape, spec, dtype, monkeypatch):
    def draw(seed):
        return tf.random.stateless_uniform(shape, seed, dtype=dtype)

    monkeypatch.setattr(random_blocks._Stream, "_is_wasteful", lambda stream, made: True)
    program = compare(draw, SEED, mesh={"x": 2, "y": 4}, out=spec, tol=0)
    assert not drawn_sizes(program)
    assert not program.collectives


@pytest.mark.parametrize("spec", ["--x-", "---x"])
def test_attention_dropout_on_a_sharded_sequence_holds_only_blocks(spec):
    def dropout(x):
        return tf.nn.experimental.stateless_dropout(x, 0.1, [1, 2])

    scores = dr.TensorSpec(
        [4, 8, 4096, 4096], tf.float32, layout(spec, dr.Mesh.abstract({"x": 64}))
    )
    program = dr.function(dropout).lower(scores)
    assert program.peak_bytes_per_device < 5 * 4 * (4 * 8 * 4096 * 4096 // 64)
    assert not program.collectives
