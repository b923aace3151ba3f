"""A TPU program goes through the same pipeline as any other, with the same options."""

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import T, compare
from tf_dtensor_rewrite.grappler_like.cluster_ops_by_policy import by_mesh

pytestmark = pytest.mark.tpu

X = T((6, 5), "xy")


def centred(x):
    return x + x - tf.reduce_sum(x, 0)


def test_after_pass_sees_the_passes_of_the_tpu(tpu, mesh):
    seen = {}

    def record(name, graph):
        seen[name] = {node.op for node in graph.walk()}

    compare(centred, X, mesh=mesh, config=dr.Config(after_pass=record))
    assert {"AddV2", "DTensorAllReduce"} <= seen["outline_computations"]
    assert {"lower_collectives", "order_effects", "cluster_ops_by_policy"} <= set(seen)
    assert list(seen)[-1] == "replicate"


def test_xla_keeps_the_waits_before_the_gathers_of_weights(tpu, mesh):
    def layers(x, *weights):
        for w in weights:
            x = tf.tanh(x @ w / 16)
        return x

    weights = [T((256, 256), "(xy)-", variable=True)] * 8
    compare(layers, T((1024, 256), "(xy)-"), *weights, mesh=mesh)
    (module,) = tpu.modules
    assert module.count("optimization_barrier") >= 6


def pairs(graph):
    users = graph.users()
    return [[node, *users[node.output]] for node in graph.nodes if node.op == "AddV2"]


@pytest.mark.parametrize("options", [{"oplist": "AddV2,Sub"}, {"cluster_policy": pairs}])
@pytest.mark.parametrize("compiled", [False, True])
def test_clusters_are_outlined_in_the_function_that_the_cores_run(mesh, options, compiled):
    config = dr.Config(compile_clusters=compiled, **options)
    program = dr.function(centred, config=config).lower(X.sharded(mesh))
    functions = [[node.op for node in f.node_def] for f in program.graph_def.library.function]
    assert functions.count(["AddV2", "Sub"]) == 1


@pytest.mark.parametrize("options", [{"oplist": "AddV2,Sub"}, {"cluster_policy": by_mesh}])
@pytest.mark.parametrize("compiled", [False, True])
def test_clusters_keep_the_values(tpu, mesh, options, compiled):
    compare(centred, X, mesh=mesh, config=dr.Config(compile_clusters=compiled, **options))
    assert len(tpu.modules) == 1
