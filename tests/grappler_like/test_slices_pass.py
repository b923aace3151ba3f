"""The `slices` pass, run alone from GraphDef to GraphDef."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

import tf_dtensor_rewrite as dr

X = np.arange(32, dtype="f").reshape(4, 8)


def traced(fn):
    with tf.Graph().as_default() as graph:
        tf.identity(fn(tf.raw_ops.Placeholder(dtype=tf.float32, shape=X.shape, name="x")), "y")
    return graph.as_graph_def()


def run(graph_def):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(graph_def, name="")
        return session.run("y:0", {"x:0": X})


@pytest.mark.parametrize(
    ("fn", "left"),
    [
        (lambda x: x[..., -6:][:, ::2][0:99], ["StridedSlice"]),
        (lambda x: tf.slice(x, [1, 1], [3, -1])[::-1][None, 0, 5:0:-2], ["StridedSlice"]),
        (lambda x: x[2:2][::-1], ["StridedSlice"]),
        (lambda x: tf.slice(x[-9:, ...], [0, 0], [4, -1]), []),
        (lambda x: xla.dynamic_slice(x, [9, -1], [2, 3]), ["StridedSlice"]),
        (lambda x: xla.dynamic_update_slice(x, [[7.0] * 3], [1, 7]), ["TensorStridedSliceUpdate"]),
    ],
)
def test_static_slices_are_merged_or_dropped_and_give_the_same(fn, left):
    before = traced(fn)
    after = dr.grappler_like.rewrite(before, ["slices", "prune"], outputs=["y"])
    assert [node.op for node in after.node if "Slice" in node.op] == left
    np.testing.assert_array_equal(run(after), run(before))


@pytest.mark.parametrize(
    ("mask", "bits", "cause"),
    [("ellipsis_mask", 0b011, "more than one ellipsis"), ("new_axis_mask", 0, "3 dimensions")],
)
def test_a_specification_that_fits_no_tensor_is_refused_by_name(mask, bits, cause):
    graph_def = traced(lambda x: x[1:, 1:, None])
    (node,) = [node for node in graph_def.node if node.op == "StridedSlice"]
    node.attr["new_axis_mask"].i, node.attr[mask].i = 0b100, bits
    with pytest.raises(ValueError, match=f"strided_slice.*{cause}"):
        dr.grappler_like.rewrite(graph_def, ["slices"], outputs=["y"])
