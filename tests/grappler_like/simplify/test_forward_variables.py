import numpy as np
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, T, assert_holds


def test_a_plain_variable_is_read_once_between_writes():
    rate, x = tf.Variable(2.0), T((8,), "x")

    def scale(x):
        before = x * rate + rate
        rate.assign_add(1.0)
        return before * rate - rate

    function, placed = dr.function(scale), x.sharded(dr.Mesh(X4))
    assert_holds(function(placed), (x.array() * 2 + 2) * np.float32(3) - 3)
    ops = [node.op for node in function.lower(placed).graph_def.node]
    assert ops.count("ReadVariableOp") == 2
