"""Frees a program's variables for other threads while it waits for something outside it.

    y = PyFunc[user's](x)      ->      t = PyFunc[pause](); y = PyFunc[user's](x); PyFunc[resume](t)

A py_function, or the generator behind an iterator, may itself read or write the variables. It would
wait for ever if the program kept their lock. `order_effects` has put every read and write either
before such an op or after it, so the variables are whole during the pause.
"""

import tensorflow as tf

from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value
from tf_dtensor_rewrite.graph.ops import Effect, effect
from tf_dtensor_rewrite.runtime.callbacks import Callback
from tf_dtensor_rewrite.runtime.locks import VariableLock

# Parts of the names of ops that run Python, or wait for what another thread does.
_WAITING = ("PyFunc", "Iterator", "Dataset", "Queue", "Barrier", "Mutex", "Stage", "Unstage")


def may_wait(node: Node) -> bool:
    return any(part in node.op for part in _WAITING) and effect(node) == Effect.WORLD


def order_stateless_python(graph: Graph) -> None:
    """Makes a stateless numpy_function an effect, since it too may look at the variables."""
    for node in graph.walk():
        if node.op == "PyFuncStateless":
            node.op = "PyFunc"


class Pauses:
    """The pauses of one program. It can run for as long as this object lives."""

    def __init__(self, graph: Graph, lock: VariableLock) -> None:
        self._pause, self._resume = Callback(lock.pause), Callback(lock.resume)
        regions = [region for node in graph.walk() for region in node.regions]
        for each in dict.fromkeys([graph, *regions]):  # Several calls may share one region.
            self._insert(each)

    def _insert(self, graph: Graph) -> None:
        b = Builder()
        resumes: dict[Node, Node] = {}
        for node in graph.nodes:
            node.controls = tuple(resumes.get(control, control) for control in node.controls)
            if not may_wait(node):
                b.nodes.append(node)
                continue
            pause = self._pause.call(b, [], [Value(tf.int64, ())])
            pause.controls, node.controls = tuple(dict.fromkeys(node.needs)), (pause,)
            b.nodes.append(node)
            resumes[node] = self._resume.call(b, pause.outputs)
            resumes[node].controls = (node,)
        graph.nodes = b.nodes
        graph.targets = [resumes.get(target, target) for target in graph.targets]
