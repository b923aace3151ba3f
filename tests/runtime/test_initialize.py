"""How `initialize` reads a cluster's description, and its refusals. None opens a port."""

import json

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tf_dtensor_rewrite.runtime.cluster.members import Members, from_resolver

resolvers = tf.distribute.cluster_resolver
TWO, FIRST = {"worker": ["127.0.0.1:2222", "127.0.0.1:2223"]}, {"type": "worker", "index": 0}


@pytest.fixture(autouse=True)
def started():
    """Once TensorFlow has started, not even a well-formed TF_CONFIG starts a server."""
    tf.constant(0)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("", "is not set"),
        ("{cluster}", "is not JSON"),
        ([], "no 'task' section"),
        ({"task": FIRST}, "no 'cluster' section"),
        ({"cluster": TWO}, "no 'task' section"),
        ({"cluster": TWO, "task": {"type": "worker", "index": 2}}, "not in its cluster"),
        ({"cluster": TWO, "task": {"type": "worker"}}, "no 'index' to say which of the 2"),
        ({"cluster": TWO, "task": {"type": ["chief"], "index": 0}}, "not in its cluster"),
        ({"cluster": TWO | {"ps": ["127.0.0.1:2224"]}, "task": FIRST}, "the job 'ps'"),
        ({"cluster": {"worker": ["127.0.0.1"]}, "task": FIRST}, "host:port"),
        ({"cluster": {"worker": "127.0.0.1:2222"}, "task": FIRST}, "host:port"),
        ({"cluster": {"worker": ["127.0.0.1:2222"] * 2}, "task": FIRST}, "same address"),
        ({"cluster": TWO, "task": FIRST}, "already started"),
        ({"cluster": TWO | {"ps": []}, "task": {"type": "ps", "index": 0}}, "not in its cluster"),
    ],
)
def test_says_what_is_wrong(monkeypatch, config, message):
    monkeypatch.setenv("TF_CONFIG", config if isinstance(config, str) else json.dumps(config))
    with pytest.raises(dr.MeshError, match=message):
        dr.initialize()


@pytest.mark.parametrize("listed", [{}, {"evaluator": ["127.0.0.1:2224"]}])
def test_an_evaluator_stays_on_its_own(monkeypatch, listed):
    config = {"cluster": TWO | listed, "task": {"type": "evaluator", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    dr.initialize()
    assert len(dr.Mesh({"x": 2}).local) == 2
    assert [dr.any_process(flag) for flag in (False, True)] == [False, True]


def test_a_mesh_of_another_process_points_to_initialize():
    mesh = dr.Mesh({"x": 1}, ["/job:worker/task:1/device:CPU:0"])
    with pytest.raises(dr.MeshError, match=r"dr.initialize\(\)"):
        dr.shard([1], dr.Layout(["x"], mesh))


def test_slurms_resolver_gives_the_cluster_and_the_task(monkeypatch):
    slurm = {"PROCID": "2", "STEP_NODELIST": "127.0.0.[1-2]", "STEP_TASKS_PER_NODE": "2,1"}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    jobs = {"worker": 2, "chief": 1}
    members = from_resolver(
        resolvers.SlurmClusterResolver(jobs, 2222, gpus_per_node=2, auto_set_gpu=False)
    )
    assert members.own_name == "/job:worker/replica:0/task:1"
    assert list(members.addresses.items()) == [
        ("/job:chief/replica:0/task:0", "127.0.0.1:2222"),
        ("/job:worker/replica:0/task:0", "127.0.0.1:2223"),
        ("/job:worker/replica:0/task:1", "127.0.0.2:2222"),
    ]


def test_a_resolvers_own_task_overrides_tf_configs(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": TWO, "task": FIRST}))
    assert from_resolver(resolvers.TFConfigClusterResolver(task_id=1)) == Members(TWO, "worker", 1)
    assert from_resolver(resolvers.TFConfigClusterResolver(task_type="evaluator")) is None


def simple(cluster, **task):
    return resolvers.SimpleClusterResolver(tf.train.ClusterSpec(cluster), **task)


@pytest.mark.parametrize(
    ("resolver", "message"),
    [
        (resolvers.SlurmClusterResolver, "takes an instance"),
        (simple({}), "SimpleClusterResolver lists no processes"),
        (simple(TWO), "not in its cluster.*task_type and task_id"),
        (simple(TWO, task_type="worker"), "which of the 2"),
        (simple(TWO | {"ps": ["127.0.0.1:2224"]}, task_type="ps"), "the job 'ps'"),
        (simple(TWO, task_type="worker", task_id=1), "already started"),
    ],
)
def test_says_what_is_wrong_with_a_resolver(resolver, message):
    with pytest.raises(dr.MeshError, match=message):
        dr.initialize(resolver)
