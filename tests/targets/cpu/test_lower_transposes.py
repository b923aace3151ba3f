import itertools

import pytest
import tensorflow as tf

from tests.oracle import T, compare, nodes_after
from tests.varying import general_ops_after

HEADS = T((8, 5, 3, 16), "x---")


def by_head(x):
    return tf.transpose(x, [0, 2, 1, 3])


def lowered(fn, *inputs):
    return nodes_after("lower_transposes", fn, *inputs, tol=0)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[1:])
def test_a_transpose_becomes_a_gather_if_the_last_dimension_stays(order):
    ops = {node.op for node in lowered(lambda x: tf.transpose(x, order), HEADS)}
    assert ops & {"GatherV2", "Transpose"} == {"GatherV2" if order[-1] == 3 else "Transpose"}


@pytest.mark.parametrize("shape", [(8, 5, 3, 2), (8, 100, 100, 8), (8, 0, 3, 16)])
def test_rows_that_are_short_many_or_missing_are_left(shape):
    assert "GatherV2" not in {node.op for node in lowered(by_head, T(shape, "x---"))}


def test_equal_transposes_on_a_device_share_their_indices():
    nodes = lowered(lambda x, y: (by_head(x), by_head(y)), HEADS, HEADS)
    gathers = [node for node in nodes if node.op == "GatherV2"]
    assert (len(gathers), len({node.inputs[1] for node in gathers})) == (8, 4)


def test_a_transpose_in_a_loop_sees_each_update(config):
    def turn(w):
        def body(i):
            w.assign(by_head(w) + w * 2)
            return (i + 1,)

        tf.while_loop(lambda i: i < 3, body, (0,))
        return by_head(w)

    state = T((8, 3, 3, 16), "x---", variable=True)
    compare(turn, state, config=config)
    assert "Transpose" not in {node.op for node in nodes_after("lower_transposes", turn, state)}


def test_a_graph_that_may_be_stored_keeps_its_transposes():
    assert "Transpose" in {node.op for node in compare(by_head, HEADS).graph_def.node}


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 1, 0, 3), (1, 0, 2, 3), (0, 1, 3, 2)])
def test_rows_are_gathered_when_their_number_varies(order):
    def inputs(size):
        return [T((*size, 3, 16), "x---")]

    sizes = [(8, 5), (5, 2), (1, 7), (0, 3), (6, 0)]
    ops = general_ops_after("lower_transposes", lambda x: tf.transpose(x, order), inputs, sizes)
    assert ("GatherV2" in ops) == (order[-1] == 3)


def test_rows_whose_length_varies_are_left():
    def inputs(length):
        return [T((8, 5, 3, length), "x---")]

    assert "GatherV2" not in general_ops_after("lower_transposes", by_head, inputs, [16, 9, 0])
