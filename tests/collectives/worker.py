"""One of two processes that send each other values which take several messages."""

import numpy as np
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.cluster.checks import assert_holds
from tests.oracle import X4, T, layout
from tf_dtensor_rewrite.collectives import messages

LIMIT = 40


def assert_messages_fit(name, graph):
    for node in graph.walk() if name == "lower_collectives" else ():
        if node.op.startswith("Collective") and node.output.is_static:
            has_a_row_each = node.op in ("CollectiveGatherV2", "CollectiveAllToAllV2")
            assert node.output.nbytes <= LIMIT * (4 if has_a_row_each else 1), node


def run(fn, x, mesh):
    return dr.function(fn, config=dr.Config(after_pass=assert_messages_fit))(x.sharded(mesh))


def check_collectives(mesh, dtype):
    x = T((12, 20), "x-", dtype, high=100)

    def move(x):
        return dr.relayout(x, layout("--", mesh)), dr.relayout(x[::-1], layout("-x", mesh))

    for got, want in zip(run(move, x, mesh), [x.array(), x.array()[::-1]]):
        assert_holds(got, want, 0)
    assert_holds(run(lambda x: dr.relayout(x, layout("-x", mesh)), x, mesh), x.array(), 0)


def check_sums(mesh):
    x = T((4, 92), "x-")

    def sums(x):
        return tf.reduce_sum(x, 0), dr.relayout(tf.reduce_sum(x * x, 0), layout("x", mesh))

    for got, want in zip(run(sums, x, mesh), [x.array(), x.array() ** 2]):
        assert_holds(got, want.sum(0))


def check_unknown_sizes(mesh):
    def repeat(x, count):
        return dr.relayout(x * tf.range(count)[None], layout("--", mesh))

    x, repeated = T((4, 1), "x-", "int32"), dr.function(repeat)
    for count in (0, 1, 10, 37):
        got = repeated(x.sharded(mesh), tf.constant(count))
        assert_holds(got, x.array() * np.arange(count), 0)
    words = T((4,), "x", "string", value=np.array([b"", b"a" * 200, b"\xff" * 41, b"bc"]))
    got = run(lambda x: dr.relayout(x, layout("-", mesh)), words, mesh)
    assert got.numpy().tolist() == words.array().tolist()


def main():
    messages.MAX_BYTES = LIMIT
    dr.configure_cpu_devices(2)
    dr.initialize()
    mesh = dr.Mesh(X4, [dr.Mesh(X4).devices[index] for index in (2, 0, 3, 1)])
    for dtype in ("float32", "int8", "complex128"):
        check_collectives(mesh, dtype)
    check_sums(mesh)
    check_unknown_sizes(mesh)
    check_unknown_sizes(dr.Mesh({"x": 2}, [mesh.devices[0], mesh.devices[1]]))  # The two hosts.


if __name__ == "__main__":
    main()
