import tensorflow as tf

from tf_dtensor_rewrite.graph import Node, Value
from tf_dtensor_rewrite.grappler_like.cluster.levels import find_clusters


def clusters(*lines, sinking=""):
    """Reads lines such as "b Mul A a w": a name, an op, its kind or "-", and its operands."""
    nodes, kinds = {}, {}
    for line in lines:
        name, op, kind, *operands = line.split()
        inputs = [nodes[operand].output for operand in operands]
        nodes[name] = Node(op, inputs, {}, [Value(tf.float32, ())], name)
        if kind != "-":
            kinds[nodes[name]] = kind
    found = find_clusters(list(nodes.values()), kinds, sinking=[nodes[name] for name in sinking])
    return ["".join(node.name for node in cluster) for cluster in found]


EXAMPLE = "w Read -", "a Exp A", "b Mul A a w", "p Print - b", "c Neg A a", "d AddV2 A c p"


def test_a_path_through_an_outside_op_splits_a_cluster():
    assert clusters(*EXAMPLE) == ["abc", "d"]


def test_an_op_that_sinks_joins_its_user():
    assert clusters(*EXAMPLE, sinking="c") == ["ab", "cd"]


def test_a_path_through_another_kind_splits_a_cluster():
    assert clusters("a Exp A", "b Neg B a", "c AddV2 A a b") == ["a", "b", "c"]


def test_no_cluster_makes_a_collective_wait_for_a_later_one():
    """With `a` and `b` in one cluster, the Send would wait for the Recv."""
    assert clusters("a Exp A", "s Send - a", "r Recv -", "b AddV2 A a r") == ["a", "b"]
