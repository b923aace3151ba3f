import concurrent.futures
import gc
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_dtensor_rewrite as dr
from tests.cli.models import (
    MEGATRON,
    Mlp,
    assert_same,
    in_clean_process,
    meta_graph,
    normal,
    op_types,
    pieces,
    save,
    serve_in_session,
    signature,
)


@pytest.mark.parametrize("backend", ["local", "raw_ops"])
def test_a_converted_model_matches_at_any_batch_size(mlp, convert, backend):
    old, new = signature(mlp), signature(convert(mlp, *MEGATRON, f"--collectives={backend}"))
    gc.collect()  # A signature outlives the model that it was taken from.
    assert new.structured_input_signature == old.structured_input_signature
    assert new.structured_outputs.keys() == old.structured_outputs.keys()
    for batch in (0, 1, 5):
        assert_same(new(x=normal(batch, 6)), old(x=normal(batch, 6)))
    for device in range(4):
        assert {(device, (6, 3)), (device, (3, 3))} <= set(pieces(new))


def test_it_runs_with_its_pieces_in_place_in_a_process_without_the_package(mlp, convert):
    code = """
old, new = (tf.saved_model.load(p).signatures["serving_default"] for p in sys.argv[1:])
assert {t.device[-5:] for t in new.captured_inputs} == {f"CPU:{i}" for i in range(4)}
x = tf.random.normal([3, 6])
np.testing.assert_allclose(new(x=x)["y"], old(x=x)["y"], atol=1e-5)
"""
    in_clean_process(code, mlp, convert(mlp, *MEGATRON), devices=4)


def test_a_server_is_told_the_shapes_of_the_outputs(mlp, convert):
    def shapes(path):
        outputs = meta_graph(path).signature_def["serving_default"].outputs
        return {name: tf.TensorShape(info.tensor_shape).as_list() for name, info in outputs.items()}

    assert shapes(convert(mlp, *MEGATRON)) == shapes(mlp) == {"y": [None, 3], "hidden": [None, 10]}


def test_each_block_is_stored_once_however_many_devices_hold_it(mlp, convert):
    out = convert(mlp, "--mesh=data=2,model=4@GPU:0-7", *MEGATRON[1:], "--collectives=local")
    stored = [shape for _, shape in tf.train.list_variables(str(out / "variables/variables"))]
    assert sorted(stored) == [[], [3]] + [[3, 3]] * 4 + [[6, 3]] * 4
    objects = meta_graph(out).object_graph_def.nodes
    devices = [node.resource.device[-5:] for node in objects if node.resource.device]
    assert sorted(devices) == sorted([f"GPU:{i}" for i in range(8)])


def test_release_frees_the_pieces(mlp, convert):
    loaded = tf.saved_model.load(str(convert(mlp, *MEGATRON)))
    handle = loaded.signatures["serving_default"].captured_inputs[0]
    assert tf.raw_ops.VarIsInitializedOp(resource=handle)
    loaded.pieces.release()
    assert not tf.raw_ops.VarIsInitializedOp(resource=handle)


@pytest.mark.parametrize("in_cycle", [False, True])
def test_a_dropped_model_is_freed_with_the_last_of_its_functions(mlp, convert, in_cycle):
    path, x = str(convert(mlp, *MEGATRON)), normal(2, 6)

    def load():
        loaded = tf.saved_model.load(path)
        loaded.itself = loaded if in_cycle else None
        return loaded, loaded.signatures["serving_default"].captured_inputs

    def count_held(handles):
        gc.collect()
        return sum(bool(tf.raw_ops.VarIsInitializedOp(resource=handle)) for handle in handles)

    handles = load()[1]
    assert count_held(handles) == 0
    loaded, handles = load()
    serve = loaded.signatures["serving_default"]
    want = serve(x=x)
    del loaded
    assert count_held(handles) == len(handles) > 0
    np.testing.assert_equal(*(tf.nest.map_structure(np.asarray, y) for y in (serve(x=x), want)))
    del serve
    assert count_held(handles) == 0


def test_models_with_collective_kernels_serve_many_calls_at_once(mlp, convert):
    flags = (*MEGATRON, "--collectives=raw_ops")
    models = {
        batch: signature(convert(mlp, *flags, f"--input_shape=x={batch},6", name=str(batch)))
        for batch in (2, 3)
    }
    types = op_types(models[2].graph.as_graph_def())
    assert "CollectiveReduceV2" in types and "MutexLock" in types
    old, inputs = signature(mlp), [step * normal(2 + step % 2, 6) for step in range(32)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for x, got in zip(inputs, pool.map(lambda x: models[len(x)](x=x), inputs)):
            assert_same(got, old(x=x))


def test_converting_needs_none_of_the_targets_devices(mlp, convert):
    out = convert(mlp, "--mesh=model=4@GPU:4-7", *MEGATRON[1:], "--input_shape=x=8,6")
    data = (out / "saved_model.pb").read_bytes()
    assert b"GPU:7" in data and b"CollectiveReduceV2" in data


def test_the_size_of_a_sharded_batch_can_be_pinned(mlp, convert, refusal):
    flags = ("--mesh=data=4", "--layout=x=data,")
    assert "--input_shape=x=8,6" in refusal(mlp, *flags, "--uneven=error")
    new = signature(convert(mlp, *flags, "--input_shape=x=7,6"))
    assert "x  float32[7, 6]  [data, -]" in convert.printed.out
    assert_same(new(x=normal(7, 6)), signature(mlp)(x=normal(7, 6)))


def test_signatures_share_the_pieces_that_one_of_them_updates(tmp_path, convert):
    model = Mlp()

    @tf.function(input_signature=[tf.TensorSpec([], name="Step-Size")])
    def shrink(step):
        return {"sum/up": tf.reduce_sum(model.up.assign_sub(step * model.up))}

    source = save(model, tmp_path / "in", serve=model.__call__, shrink=shrink)
    out = convert(source, "--mesh=data=2,model=4", *MEGATRON[1:], "--verify")
    old, new = (tf.saved_model.load(str(path)).signatures for path in (source, out))
    assert new["shrink"].structured_input_signature == old["shrink"].structured_input_signature
    assert_same(new["shrink"](tf.constant(0.5)), old["shrink"](tf.constant(0.5)))
    assert_same(new["serve"](x=normal(2, 6)), old["serve"](x=normal(2, 6)))
    chosen = convert(source, *MEGATRON, "--signatures=serve", name="chosen")
    assert list(tf.saved_model.load(str(chosen)).signatures) == ["serve"]


def test_tables_assets_and_constants_are_kept(tmp_path, convert):
    (tmp_path / "words.txt").write_text("a\nb\nc\n")
    model = tf.Module()
    model.rows = tf.Variable(normal(8, 4), name="rows")
    model.note = tf.saved_model.Asset(tmp_path / "words.txt")
    model.words = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1), 3
    )
    model.extra = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
    model.extra.insert(["b"], tf.constant([5], tf.int64))
    shape = tf.constant([-1, 2, 2])

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "words")])
    def embed(words):
        rows = tf.gather(model.rows, model.words.lookup(words) + model.extra.lookup(words))
        return {"rows": tf.reshape(rows, shape), "note": tf.io.read_file(model.note)}

    source = save(model, tmp_path / "in", embed=embed)
    (source / "assets.extra").mkdir()
    (source / "assets.extra" / "warmup").write_text("kept")
    out = convert(source, "--mesh=model=4", "--layout=rows=model,", "--verify")
    shutil.rmtree(source)
    (tmp_path / "words.txt").unlink()
    moved = out.rename(tmp_path / "moved")
    words = ["c", "b", "z"]
    for got in (
        signature(moved, "embed")(words=tf.constant(words)),
        serve_in_session(moved, "embed", words=words),
    ):
        np.testing.assert_array_equal(got["rows"], model.rows.numpy()[[2, 6, 3]].reshape(3, 2, 2))
        assert got["note"] == b"a\nb\nc\n"
    assert (moved / "assets.extra" / "warmup").read_text() == "kept"


def test_variables_of_one_name_stay_apart(tmp_path, convert):
    model = tf.Module()
    model.a, model.b = tf.Variable(normal(4, 4)), tf.Variable(2 * normal(4, 4))
    model.__call__ = tf.function(
        lambda z, a: (a @ model.b, z @ model.a), [tf.TensorSpec([2, 4]), tf.TensorSpec([3, 4])]
    )
    out = convert(save(model, tmp_path / "in"), "--mesh=x=2", "--layout=Variable=x,", "--verify")
    inputs = normal(2, 4), normal(3, 4)
    assert_same(tf.saved_model.load(str(out))(*inputs), model.__call__(*inputs))


def test_annotations_in_the_graph_give_the_layouts(tmp_path, convert):
    model, layout = Mlp(), dr.Layout([None, "x"], dr.Mesh({"x": 2}))
    model.__call__ = tf.function(
        lambda x: x @ dr.relayout(model.up.read_value(), layout), [tf.TensorSpec([None, 6])]
    )
    new = signature(convert(save(model, tmp_path / "in"), "--verify"))
    assert pieces(new) == [(0, (6, 5)), (1, (6, 5))]


def test_loops_and_branches_convert(tmp_path, convert):
    model = Mlp()

    @tf.function(input_signature=[tf.TensorSpec([None, 6], name="x")])
    def repeat(x):
        for _ in tf.range(3):
            x = tf.tanh(tf.matmul(x @ model.up, model.up, transpose_b=True))
        return x @ model.up @ model.down if tf.reduce_sum(x) > 0 else x[:, :3]

    source = save(model, tmp_path / "in", serving_default=repeat)
    old, new = signature(source), signature(convert(source, *MEGATRON))
    for x in (normal(2, 6), -normal(2, 6)):
        assert_same(new(x=x), old(x=x), 1e-4)


def test_a_keras_export_keeps_its_serve_method(tmp_path, convert):
    layers = [keras.layers.Dense(8, "relu", name="up"), keras.layers.Dense(2, name="down")]
    model = keras.Sequential([keras.Input([4], name="x"), *layers])
    model.export(tmp_path / "in", verbose=False)
    loaded = tf.saved_model.load(str(convert(tmp_path / "in", *MEGATRON)))
    assert set(loaded.signatures) == {"serve", "serving_default"}
    assert convert.printed.out.count("Collectives: 1") == 1  # The two are one function.
    assert_same(loaded.serve(normal(3, 4)), model(normal(3, 4)))


def test_passes_alone_run_on_a_saved_model(mlp, convert):
    out = convert(mlp, "--passes=cluster_ops_by_policy", "--oplist=AddV2,Sub", "--verify")
    functions = signature(out).graph.as_graph_def().library.function
    assert ["AddV2", "Sub"] in [[node.op for node in each.node_def] for each in functions]


def test_verify_refuses_a_difference_and_writes_nothing(tmp_path, refusal):
    model = tf.Module()
    model.__call__ = tf.function(lambda x: x + tf.random.normal([4]), [tf.TensorSpec([4])])
    assert "differs" in refusal(save(model, tmp_path / "in"), "--mesh=x=2", "--verify")


def test_verify_says_why_the_original_does_not_run(tmp_path, refusal):
    model = tf.Module()
    model.__call__ = tf.function(lambda x: tf.reshape(x, [7, 2]), [tf.TensorSpec([None], name="x")])
    message = refusal(save(model, tmp_path / "in"), "--mesh=x=2", "--verify")
    assert "requested shape has 14" in message and "--input_shape=x=" in message


def test_only_stock_ops_remain(mlp, convert):
    types = op_types(signature(convert(mlp, *MEGATRON)).graph.as_graph_def())
    assert types.count("MatMul") >= 2
    assert not [op for op in types if op.startswith(("DTensor", "Mesh", "Relayout"))]


def test_awkward_names_of_inputs_and_outputs_are_kept(tmp_path, convert):
    named = [tf.TensorSpec([2], name=name) for name in ("z/Ids", "Mask-1", "a.b")]
    model = tf.Module()
    model.__call__ = tf.function(
        lambda x, Y, a, b, c: {"é": x - Y, "a:b": a - 2 * b + 3 * c},
        [tf.TensorSpec([2]), tf.TensorSpec([2]), *named],
    )
    source = save(model, tmp_path / "in")
    out = convert(source, "--mesh=x=2", "--layout=Mask-1=x", "--verify")
    assert signature(out).structured_input_signature == signature(source).structured_input_signature
    names = meta_graph(source).signature_def["serving_default"].inputs
    inputs = {name: [index, 1] for index, name in enumerate(sorted(names))}
    assert_same(*(serve_in_session(path, "serving_default", **inputs) for path in (out, source)))
