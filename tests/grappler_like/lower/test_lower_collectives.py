import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, T, compare, kinds
from tf_dtensor_rewrite.collectives import local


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


@pytest.mark.parametrize("columns", [4, 1 << 11, 1 << 13])
@pytest.mark.parametrize("count", [4, 16])
def test_a_local_reduce_scatter_has_no_more_edges_than_its_data_calls_for(
    count, columns, monkeypatch
):
    monkeypatch.setattr(local, "_SUMMED_SLAB_BYTES", 1 << 16)
    mesh, x = dr.Mesh({"x": count}), T((count, 16, columns), "x--")
    config = dr.Config(fuse=False)
    program = compare(lambda x: tf.reduce_sum(x, 0), x, mesh=mesh, config=config, out="x-")
    assert kinds(program) == ["reduce_scatter"]
    terms = sum(len(node.input) for node in program.graph_def.node if node.op == "AddN")
    slabs = max(1, 16 * columns * 4 >> 16)
    assert terms == count * min(count, slabs)
