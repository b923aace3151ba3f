"""A TPU without hardware: a real TPUStrategy whose computations jaxlib runs on CPU replicas."""

import os
import pickle
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.tpu import bridge
from tf_dtensor_rewrite.graph.importer import import_graph


class _Board(tf.distribute.cluster_resolver.TPUClusterResolver):
    """Reports eight cores. With `tpu="local"`, a resolver asks no server."""

    def __init__(self):
        super().__init__(tpu="local")

    def get_tpu_system_metadata(self):
        cores = [types.SimpleNamespace(name=f"{bridge.HOST}/device:TPU:{i}") for i in range(8)]
        return tf.tpu.experimental.TPUSystemMetadata(8, 1, 8, None, cores)


def tpu_strategy(cores=range(8)):
    """A strategy whose replicas are these cores, or with None one that assigns none."""
    if cores is None:
        return tf.distribute.TPUStrategy(_Board())
    places = [[core % 2, core // 2, 0, 0] for core in range(8)]
    topology = tf.tpu.experimental.Topology(mesh_shape=[2, 4, 1, 1], device_coordinates=[places])
    assignment = tf.tpu.experimental.DeviceAssignment(topology, [[places[core]] for core in cores])
    return tf.distribute.TPUStrategy(_Board(), experimental_device_assignment=assignment)


class Simulator:
    """Stands in for the TPU runtime.

    Attributes:
        modules: The HLO of each computation so far.
    """

    def __init__(self):
        python = os.environ.get("JAXLIB_PYTHON", sys.executable)
        command = [python, str(Path(__file__).with_name("jax_replicas.py"))]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.modules = []
        self._traces = []  # A py_function lives as long as its trace does.

    def close(self):
        self.process.communicate(timeout=60)

    def simulated(self, run, count):
        """A graph that does on the CPU what `run`, a traced `strategy.run`, would on a TPU."""
        cluster = bridge.compile_cluster(run)
        self.modules.append(cluster.hlo)
        dtypes = [value.dtype for value in run.results]
        dtypes += [run.params[i].content for _, params in cluster.updates for i in params]

        def execute(*values):
            operands = [[np.asarray(values[i]) for i in params] for params in cluster.operands]
            made = self._ask(cluster.hlo, count, operands)
            updates = [array for result, _ in cluster.updates for array in made[result]]
            return [made[result][replica] for result, replica in cluster.results] + updates

        def host(*params):
            values = [
                tf.raw_ops.ReadVariableOp(resource=p, dtype=v.content) if v.is_resource else p
                for p, v in zip(params, run.params)
            ]
            made = tf.py_function(execute, values, dtypes) if dtypes else []
            handles = [params[i] for _, variables in cluster.updates for i in variables]
            for handle, value in zip(handles, made[len(run.results) :], strict=True):
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)
            return made[: len(run.results)]

        specs = [tf.TensorSpec(None, value.dtype) for value in run.params]
        self._traces.append(tf.function(host, autograph=False).get_concrete_function(*specs))
        traced = self._traces[-1].graph
        params = {tensor.op.name: value.like() for tensor, value in zip(traced.inputs, run.params)}
        outputs = [t.name for t in traced.outputs] + [f"^{o.name}" for o in traced.control_outputs]
        return import_graph(traced.as_graph_def(), outputs, inputs=params)

    def _ask(self, *request):
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        if isinstance(reply := pickle.load(self.process.stdout), Exception):
            raise reply
        return reply
