import gzip

import numpy as np
import pytest
import tensorflow as tf

from tests.cli.models import MEGATRON, Mlp, normal, save
from tf_dtensor_rewrite.cli import verify_inputs
from tf_dtensor_rewrite.cli.location import Location
from tf_dtensor_rewrite.cli.model import Entry, Source
from tf_dtensor_rewrite.graph import Value


def example(index):
    floats = tf.train.FloatList(value=[index, 1, 2, 3, 4, 0])  # Its last bytes are zeros.
    features = tf.train.Features(feature={"x": tf.train.Feature(float_list=floats)})
    return tf.train.Example(features=features).SerializeToString()


def write_records(path, records, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return path


def write_arrays(path, **arrays):
    np.savez(path, **arrays)
    return path


def entry(name="serve", /, **inputs):
    sources = {key: Source(key, "input", Value(*kind)) for key, kind in inputs.items()}
    return Entry(name, tf.compat.v1.GraphDef(), sources, [])


def calls(file, *entries):
    samples = verify_inputs.read([Location.of(file)], entries)
    return [(s.entry.name, {k.name: v for k, v in s.inputs.items()}) for s in samples]


@pytest.fixture(scope="module")
def parser(tmp_path_factory):
    """Signatures for examples, for arrays, and for numbers as text."""
    model, strings = Mlp(), [tf.TensorSpec([None], tf.string, "examples")]

    @tf.function(input_signature=strings)
    def classify(examples):
        features = {"x": tf.io.FixedLenFeature([6], tf.float32)}
        return model.forward(tf.io.parse_example(examples, features)["x"])

    number = tf.function(lambda text: tf.strings.to_number(text), strings)
    signatures = {"classify": classify, "predict": model.__call__, "number": number}
    return save(model, tmp_path_factory.mktemp("parser"), **signatures)


def test_each_signature_is_verified_on_the_files_that_it_takes(parser, convert, tmp_path):
    records = write_records(tmp_path / "a", map(example, range(35)), "GZIP")
    arrays = write_arrays(tmp_path / "b.npz", x=np.ones((5, 6)))
    flags = ("--mesh=data=2,model=2", *MEGATRON[1:], "--layout=examples=data")
    convert(parser, *flags, f"--verify_inputs={records}", f"--verify_inputs={arrays}")
    assert f"2 of classify, on {records}\n" in convert.printed.out
    assert f"1 of predict, on {arrays}\n" in convert.printed.out
    assert "2 of number, on seeded random inputs\n" in convert.printed.out


def test_a_model_that_refuses_its_inputs_is_not_called_verified(parser, refusal, tmp_path):
    flags = (*MEGATRON, "--signatures=classify")
    assert "--verify_inputs=FILE" in refusal(parser, *flags, "--verify")
    records = write_records(tmp_path / "a", [b""])
    assert "Feature: x" in refusal(parser, *flags, f"--verify_inputs={records}")
    message = refusal(parser, *MEGATRON[:1], "--signatures=number", f"--verify_inputs={records}")
    assert "number does not run on these inputs" in message


def test_a_difference_on_the_given_inputs_is_found(refusal, tmp_path):
    model = tf.Module()
    model.__call__ = tf.function(
        lambda x: x + tf.nn.relu(x - 100) * tf.random.normal([4]), [tf.TensorSpec([4], name="x")]
    )
    arrays = write_arrays(tmp_path / "a.npz", x=np.full(4, 200))
    flags = ("--mesh=a=2", f"--verify_inputs={arrays}")
    assert "differs" in refusal(save(model, tmp_path / "in"), *flags)


def test_a_graph_def_is_initialised_before_it_gets_the_inputs(convert, tmp_path):
    with tf.Graph().as_default() as graph:
        w = tf.Variable(np.eye(6, dtype="f"), name="w")
        examples = tf.compat.v1.placeholder(tf.string, [None], "examples")
        features = tf.io.parse_example(examples, {"x": tf.io.FixedLenFeature([6], tf.float32)})
        tf.matmul(features["x"], w, name="y")
        tf.group(w.initializer, name="init")
    (source := tmp_path / "in.pb").write_bytes(graph.as_graph_def().SerializeToString())
    records = write_records(tmp_path / "a", map(example, range(3)))
    flags = ("--outputs=y,init", "--mesh=a=2", "--fsdp=a", f"--verify_inputs={records}")
    convert(source, *flags, name="out.pb")
    assert f"1 of y, on {records}" in convert.printed.out


def test_a_file_of_inputs_is_never_replaced(mlp, refusal, tmp_path):
    arrays = write_arrays(tmp_path / "a.npz", x=normal(2, 6))
    flags = (f"--verify_inputs={arrays}", f"--report={arrays}", "--overwrite")
    assert "a file of inputs" in refusal(mlp, *MEGATRON, *flags)


def test_arrays_take_the_dtypes_of_the_inputs(tmp_path):
    given = {"x": [0.5], "ids": [[7]], "word": "é", "on": True}
    dtypes = {"x": tf.bfloat16, "ids": tf.int32, "word": tf.string, "on": tf.bool}
    serve = entry(**{name: (dtype, None) for name, dtype in dtypes.items()})
    ((_, found),) = calls(write_arrays(tmp_path / "a.npz", **given), serve)
    assert {name: array.tolist() for name, array in found.items()} == given | {"word": "é".encode()}
    assert {name: tf.as_dtype(array.dtype) for name, array in found.items()} == dtypes


def test_one_file_feeds_each_signature_that_it_suits(tmp_path):
    file = write_arrays(tmp_path / "a.npz", x=np.ones(3), ids=[1])
    entries = entry("a", x=(tf.float32, (3,))), entry("b", x=(tf.float32, (4,)))
    assert [name for name, _ in calls(file, *entries, entry("c", ids=(tf.int32, (1,))))] == [*"ac"]
    with pytest.raises(ValueError, match=r"npz: For c, 'ids' has the shape \[1\]"):
        calls(file, *entries, entry("c", ids=(tf.int32, (2,))))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"arr_0": [1]}, "an array 'arr_0', but the model's inputs are 'x', 'ids'"),
        ({"ids": None}, "no array named 'ids'"),
        ({"x": np.ones(6)}, r"'x' has the shape \[6\], but the input has \[None, 6\]"),
        ({"ids": [0.5]}, "'ids' has the dtype float64, but the input has int32"),
        ({"ids": [2**31]}, "do not fit in int32"),
        ({"x": np.ones((2, 6), tf.bfloat16.as_numpy_dtype)}, "save it as float32"),
        ({"ids": np.array([b"a"], object)}, "Python objects"),
    ],
)
def test_a_wrong_array_is_named(tmp_path, changes, words):
    arrays = {"x": np.ones((2, 6)), "ids": [1]} | changes
    file = write_arrays(tmp_path / "a.npz", **{k: v for k, v in arrays.items() if v is not None})
    with pytest.raises(ValueError, match=words):
        calls(file, entry(x=(tf.float32, (None, 6)), ids=(tf.int32, (1,))))


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
@pytest.mark.parametrize(
    ("shape", "shapes"),
    [
        ((None,), [(32,), (3,)]),
        (None, [(32,), (3,)]),
        ((None, 1), [(32, 1), (3, 1)]),
        ((), [()] * 35),
        ((16,), [(16,)] * 2),
    ],
)
def test_records_arrive_whole_in_the_shape_of_the_input(tmp_path, compression, shape, shapes):
    records = list(map(example, range(35)))
    found = calls(write_records(tmp_path / "a", records, compression), entry(e=(tf.string, shape)))
    assert [inputs["e"].shape for _, inputs in found] == shapes
    given = [record for _, inputs in found for record in inputs["e"].flat]
    assert given == records[: len(given)]


def test_only_the_first_records_of_a_long_file_are_read(tmp_path):
    file = write_records(tmp_path / "a", [b"a"] * 1000)
    assert len(calls(file, entry(e=(tf.string, ())))) == verify_inputs.MAX_RECORDS


def test_gzip_files_may_be_joined(tmp_path):
    part = gzip.compress(write_records(tmp_path / "a", [b"a"]).read_bytes())
    (tmp_path / "b").write_bytes(2 * part)
    assert len(calls(tmp_path / "b", entry(e=(tf.string, ())))) == 2


@pytest.mark.parametrize("kind", ["", "GZIP", "ZLIB", "npz"])
def test_a_truncated_file_is_refused(tmp_path, kind):
    if kind == "npz":
        file = write_arrays(tmp_path / "a.npz", e=["a", "b"])
    else:
        file = write_records(tmp_path / "a", [example(0), example(1)], kind)
    data = file.read_bytes()
    for length in (0, 3, 20, len(data) // 2 + 5, len(data) - 10, len(data) - 1):
        file.write_bytes(data[:length])
        with pytest.raises(ValueError, match="truncated"):
            calls(file, entry(e=(tf.string, (None,))))


def test_the_wrong_kind_of_file_is_explained(tmp_path):
    np.save(tmp_path / "one.npy", np.ones(3))
    (tmp_path / "table.csv").write_text("a,b\n1,2\n" * 9)
    write_records(tmp_path / "records", [b"a"])
    for name, serve, words in (
        ("one.npy", entry(x=(tf.float32, (3,))), "np.savez"),
        ("table.csv", entry(x=(tf.float32, (3,))), "neither an .npz nor a TFRecord"),
        ("records", entry(x=(tf.float32, (3,))), r"one input of strings, but it takes 'x' \(float"),
        ("records", entry(e=(tf.string, (3,))), "takes 3 records at once"),
        ("nothing", entry(x=(tf.float32, (3,))), "does not exist"),
    ):
        with pytest.raises(ValueError, match=words):
            calls(tmp_path / name, serve)
