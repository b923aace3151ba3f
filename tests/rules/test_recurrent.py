"""cuDNN's recurrent ops have no CPU kernel, so these tests read the program and run nothing."""

import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.oracle import X4, kinds, layout

STEPS, FEATURES, UNITS, WEIGHTS = 5, 3, 2, 56


def lowered(mode, time_major, batch, branch=False, **attrs):
    """The program of a forward and a backward pass, and its nodes by name."""

    def step(x, state, weights, lengths):
        def run():
            cell = state if mode == "lstm" else 0.0
            operands = {"input": x, "input_h": state, "input_c": cell, "params": weights}
            options = {"rnn_mode": mode, "time_major": time_major, **attrs}
            return tf.raw_ops.CudnnRNNV3(**operands, sequence_lengths=lengths, **options).output

        with tf.GradientTape() as tape:
            tape.watch(weights)
            y = tf.cond(weights[0] > 0, run, lambda: run() * 2) if branch else run()
        return tape.gradient(y, weights)

    def spec(shape, text, dtype=tf.float32):
        return dr.TensorSpec(shape, dtype, layout(text, dr.Mesh(X4)))

    def sequence(steps, width):
        if time_major:
            return spec([steps, batch, width], "-x-")
        return spec([batch, steps, width], "x--")

    operands = sequence(STEPS, FEATURES), sequence(1, UNITS), spec([WEIGHTS], "-")
    program = dr.function(tf.function(step, autograph=False)).lower(
        *operands, spec([batch], "x", tf.int32)
    )
    return program, {node.name: node for node in program.graph_def.node}


@pytest.mark.parametrize("batch", [8, 7])
@pytest.mark.parametrize("time_major", [True, False])
@pytest.mark.parametrize("mode", ["lstm", "gru"])
def test_each_device_runs_its_sequences_and_keeps_its_reserve_space(mode, time_major, batch):
    program, nodes = lowered(mode, time_major, batch)
    assert kinds(program) == ["all_reduce"]
    assert program.flops_per_device >= 6 * WEIGHTS * STEPS * 2
    gradients = [node for node in nodes.values() if node.op == "CudnnRNNBackpropV3"]
    assert len({node.device for node in gradients}) == 4
    assert sum(node.op == "CudnnRNNV3" for node in nodes.values()) == 4
    for node in gradients:
        name, output = node.input[11].split(":")
        assert (nodes[name].op, nodes[name].device, output) == ("CudnnRNNV3", node.device, "3")


def test_a_gradient_in_another_branch_makes_its_own_reserve_space():
    program, _ = lowered("lstm", True, 8, branch=True)
    bodies = [[node.op for node in f.node_def] for f in program.graph_def.library.function]
    backward = [ops for ops in bodies if "CudnnRNNBackpropV3" in ops]
    assert backward
    assert all(ops.count("CudnnRNNV3") == ops.count("CudnnRNNBackpropV3") == 4 for ops in backward)


def test_dropout_between_layers_runs_on_the_whole_batch():
    program, _ = lowered("lstm", True, 8, dropout=0.5)
    assert "CudnnRNNV3" in program.fallbacks
