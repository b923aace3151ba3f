"""How a converted model holds its pieces: packed, or as variables that are found by name."""

import gc

import numpy as np
import pytest
import tensorflow as tf

from tests.cli.models import (
    MEGATRON,
    assert_same,
    meta_graph,
    normal,
    op_types,
    save,
    serve_in_session,
    signature,
)


class Stack(tf.Module):
    """Kernels that are only read, other dtypes, and two variables that `step` updates."""

    def __init__(self, layers):
        names = [f"{i}/{('up', 'down')[i % 2]}/kernel" for i in range(layers)]
        self.kernels = [
            tf.Variable(tf.eye(8) + normal(layers, 8, 8)[i] / 20, name=name)
            for i, name in enumerate(names)
        ]
        self.last = tf.Variable(normal(8, 8), name="last/up/kernel")
        self.shift, self.label = tf.Variable(3), tf.Variable("label")
        self.count = tf.Variable(0, dtype=tf.int64)
        self.serve = tf.function(self._serve, [tf.TensorSpec([None, 8], name="x")])
        self.step = tf.function(self._step, [])

    def _serve(self, x):
        for kernel in self.kernels:
            x = tf.tanh(x @ kernel)
        return {"y": x @ self.last, "n": self.shift + tf.strings.length(self.label)}

    def _step(self):
        self.last.assign(2 * self.last)
        return {"count": self.count.assign_add(1)}


def saved_stack(path, layers):
    model = Stack(layers)
    return save(model, path, serve=model.serve, step=model.step)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    return saved_stack(tmp_path_factory.mktemp("stack"), 40)  # More than one pack holds.


def count_held(variables):
    """How many of these VarHandleOps still find their variable."""
    gc.collect()
    count = 0
    for node in variables:
        with tf.device(node.device):
            dtype, name = tf.as_dtype(node.attr["dtype"].type), node.attr["shared_name"].s
            handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=None, shared_name=name)
            count += bool(tf.raw_ops.VarIsInitializedOp(resource=handle))
    return count


def test_more_pieces_need_no_more_functions_or_objects(tmp_path, stack, convert):
    small = meta_graph(convert(saved_stack(tmp_path / "in", 2), *MEGATRON, name="small"))
    large = meta_graph(convert(stack, *MEGATRON, "--verify"))
    assert len(large.object_graph_def.nodes) == len(small.object_graph_def.nodes)
    assert len(large.graph_def.library.function) == len(small.graph_def.library.function)
    for op in ("ReadVariableOp", "VarHandleOp", "Identity"):
        assert op_types(large.graph_def).count(op) < op_types(small.graph_def).count(op) + 38


def test_two_loads_share_nothing_and_each_frees_its_variables(stack, convert):
    path, x = str(convert(stack, *MEGATRON)), normal(2, 8)
    first, second = (tf.saved_model.load(path).signatures for _ in range(2))
    y = signature(stack, "serve")(x=x)["y"]
    assert first["step"]()["count"] == 1
    assert_same(first["serve"](x=x)["y"], 2 * y, 1e-4)
    functions = first["step"].graph.as_graph_def().library.function
    variables = [node for each in functions for node in each.node_def if node.op == "VarHandleOp"]
    assert count_held(variables) == len(variables) > 4
    del first
    assert count_held(variables) == 0
    assert_same(second["serve"](x=x)["y"], y, 1e-4)


def test_calls_within_a_function_keep_their_order(stack, convert):
    @tf.function
    def steps(signatures, x):
        return [(signatures["serve"](x=x)["y"], signatures["step"]()) for _ in range(3)]

    old, new = (tf.saved_model.load(str(path)) for path in (stack, convert(stack, *MEGATRON)))
    got, want = (steps(dict(model.signatures), normal(2, 8)) for model in (new, old))
    assert_same(got, want, 1e-4)


@pytest.mark.parametrize("flags", [MEGATRON, ["--passes=inline_calls"]])
def test_a_loaded_model_is_checkpointed_and_saved_again(tmp_path, stack, convert, flags):
    path, x = str(convert(stack, *flags)), normal(2, 8)
    old, loaded = tf.saved_model.load(str(stack)), tf.saved_model.load(path)
    for model in (old, loaded):
        model.signatures["step"]()
    want = old.signatures["serve"](x=x)

    restored = tf.saved_model.load(path)
    tf.train.Checkpoint(restored).read(tf.train.Checkpoint(loaded).write(str(tmp_path / "state")))
    tf.saved_model.save(loaded, tmp_path / "again", loaded.signatures)
    again = tf.saved_model.load(str(tmp_path / "again"))
    gc.collect()
    for model in (loaded, restored, again):
        assert_same(model.signatures["serve"](x=x), want, 1e-4)
    config_file = tmp_path / "out" / "mesh_session_config.pbtxt"
    served = serve_in_session(tmp_path / "again", "serve", config_file, x=x.numpy())
    np.testing.assert_allclose(served["y"], want["y"], 1e-4, 1e-4)
    again.pieces.release()
    assert_same(loaded.signatures["serve"](x=x), want, 1e-4)


def test_a_session_saves_the_pieces_that_it_updated(tmp_path, stack, convert):
    path, config = convert(stack, *MEGATRON), tf.compat.v1.ConfigProto(device_count={"CPU": 4})
    with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
        meta = tf.compat.v1.saved_model.load(session, ["serve"], str(path))
        session.run(meta.signature_def["step"].outputs["count"].name)
        saver = meta.saver_def
        session.run(saver.save_tensor_name, {saver.filename_tensor_name: str(tmp_path / "state")})
    old, new = map(
        tf.train.load_checkpoint, (str(path / "variables/variables"), tmp_path / "state")
    )
    for name, factor in (("last-up-kernel", 2), ("39-down-kernel", 1)):
        key = f"pieces/.ATTRIBUTES/{name}-block_3"
        np.testing.assert_array_equal(new.get_tensor(key), factor * old.get_tensor(key))


def test_whole_variables_are_found_from_any_device(stack, convert):
    path, x = convert(stack, "--passes=inline_calls"), normal(2, 8)
    with tf.device("CPU:1"):
        new = signature(path, "serve")
    with tf.device("CPU:2"):
        assert_same(new(x=x), signature(stack, "serve")(x=x), 1e-4)
