import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, T, compare


def test_each_device_waits_for_its_own_copy_of_a_control():
    edges = set()

    def after_pass(name, graph):
        if name == "span_processes":
            nodes = {node.op: node for node in graph.nodes}
            graph.nodes.sort(key=lambda node: node.op == "Cos")
            nodes["DTensorAllReduce"].controls = (nodes["Sin"],)
            nodes["Cos"].controls = (nodes["DTensorAllReduce"],)
        if name == "order_collectives":
            edges.update((c.op, c.device, n.op, n.device) for n in graph.nodes for c in n.controls)

    config = dr.Config(collectives="raw_ops", after_pass=after_pass)
    compare(lambda x: (tf.sin(x), tf.reduce_sum(x), tf.cos(x)), T((8,), "x"), config=config)
    pairs = [("Sin", "CollectiveReduceV2"), ("CollectiveReduceV2", "Cos")]
    assert edges == {(a, d, b, d) for a, b in pairs for d in dr.Mesh(X4).devices}
