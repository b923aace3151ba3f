"""Turns a program's large constants into captured tensors, which its devices can share.

    f(x): c = Const[4 MB](); y = MatMul(x, c)      ->      f(x, c): y = MatMul(x, c)

The unrolled graph has a copy of each constant for each device, and TensorFlow copies that graph
several times more on its way to the kernels.
"""

import dataclasses

from tf_dtensor_rewrite import tf_private
from tf_dtensor_rewrite.graph import Builder, Graph, Node, Value, rewrite_nodes
from tf_dtensor_rewrite.graph.inference import FOLD_LIMIT
from tf_dtensor_rewrite.graph.ir import LOOPS
from tf_dtensor_rewrite.layouts import Layout
from tf_dtensor_rewrite.runtime import blocks
from tf_dtensor_rewrite.runtime.tensor import ShardedTensor, TensorSpec


def lift_large_constants(program: Graph) -> tuple[Graph, list[ShardedTensor]]:
    """A program with a new last parameter for each large constant, and what feeds those."""
    if not any(map(_is_large_constant, program.walk())):
        return program, []
    program = program.copy()
    constants = _lift(program)
    program.params += constants
    return program, [_placed(constant) for constant in constants.values()]


def _is_large_constant(node: Node) -> bool:
    if node.op != "Const" or node.once:
        return False
    value = node.output
    is_numeric = value.dtype.is_numeric or value.dtype.is_bool
    return value.const is not None and is_numeric and value.size > FOLD_LIMIT


def _lift(graph: Graph) -> dict[Value, Value]:
    """Removes the large constants. Returns, with each, the parameter that the graph now needs."""
    constants: dict[Value, Value] = {}

    def new_param(constant: Value) -> Value:
        param = _like(constant)
        constants[param] = constant
        return param

    def visit(b: Builder, node: Node) -> list[Value] | None:
        if _is_large_constant(node):
            return [new_param(node.output)]
        for owner in node.regions:
            for param, constant in _lift(owner).items():
                node.inputs.append(new_param(constant))
                for region in node.regions:
                    region.params.append(param if region is owner else _like(constant))
                if node.op in LOOPS:  # A loop's body hands every operand on.
                    body = node.regions[1]
                    body.results.append(body.params[-1])
                    output = dataclasses.replace(param, node=node, index=len(node.outputs))
                    node.outputs.append(output)
        return None

    rewrite_nodes(graph, visit, regions=False)
    return constants


def _like(constant: Value) -> Value:
    return Value(constant.dtype, constant.shape, layout=_layout(constant), name="constant")


def _layout(constant: Value) -> Layout:
    assert constant.node is not None
    assert constant.node.mesh is not None
    return Layout.replicated(constant.node.mesh, constant.rank)


def _placed(constant: Value) -> ShardedTensor:
    whole, layout = tf_private.host_tensor(constant.const, constant.dtype), _layout(constant)
    spec = TensorSpec(constant.sizes, constant.dtype, layout)
    return ShardedTensor(spec, blocks.split(whole, layout, constant.sizes))
