import tensorflow as tf

from tests.grappler_like.in_time.test_chunk_chains import by_matmul
from tests.oracle import T, nodes_after


def updates(fn):
    inputs = T((8, 6), "x-", variable=True), T((8, 6), "x-")
    return [node.op for node in nodes_after("update_in_place", fn, *inputs)]


def test_a_plain_update_happens_in_place():
    assert "AssignSubVariableOp" in updates(lambda w, d: [w.assign(w - d), d][1])
    assert "AssignSubVariableOp" in updates(lambda w, d: [w.assign_sub(d), d][1])


def test_a_variable_that_changed_since_its_read_is_assigned():
    def stale(w, d):
        old = w.read_value()
        w.scatter_add(tf.IndexedSlices(d[:2], [0, 5]))
        w.assign(old - d)
        return d

    assert "AssignSubVariableOp" not in updates(stale)


def test_a_scatter_into_a_tensor_leaves_the_old_one_to_its_other_readers():
    def scatter(w, d):
        old = d * 2
        return tf.tensor_scatter_nd_add(old, [[0], [5], [5]], d[:3]), old, w + 0

    assert "ScatterNdNonAliasingAdd" in updates(scatter)


def test_a_loop_stacks_its_chunks_without_copying_the_stack():
    x = T((2, 2, 4096, 4), "x---")
    loops = [node for node in nodes_after("update_in_place", by_matmul, x, x, x) if node.regions]
    ops = {node.op for loop in loops for node in loop.regions[1].walk()}
    assert "ScatterNdNonAliasingAdd" in ops and "TensorScatterUpdate" not in ops
