"""--verify_inputs: reads the user's own inputs, and deals them to the signatures that they suit.

An .npz is one call. It suits each signature whose inputs it has, by name, dtype and shape. A
TFRecord file suits each signature whose only input is strings, and its records go in as batches.
"""

import io
import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.cli.location import Location
from tf_dtensor_rewrite.cli.model import Entry, Inputs, Source

MAX_RECORDS = 256
"""No more are read, so that a shard of the training data can be given as it is."""

_BATCH = 32
_RECORD_FRAME = 16
"""The bytes around each record: its length, and two checksums."""

_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_NPY = b"\x93NUMPY"


class Sample(NamedTuple):
    """The inputs of one call."""

    entry: Entry
    inputs: Inputs
    file: Location


class _Mismatch(ValueError):
    """A file does not suit one signature. It may suit another."""


def read(files: Iterable[Location], entries: Sequence[Entry]) -> list[Sample]:
    samples = []
    for file in files:
        try:
            samples += _samples(file, [entry for entry in entries if entry.inputs])
        except ValueError as error:
            raise ValueError(f"--verify_inputs={file}: {error}") from None
    return samples


def _samples(file: Location, entries: Sequence[Entry]) -> list[Sample]:
    if not file.is_file():
        raise ValueError("It is not a regular file." if file.exists() else "It does not exist.")
    if not entries:
        raise ValueError("The model has no inputs.")
    start = file.head(len(_NPY))
    if start == _NPY:
        raise ValueError("It is one array without a name. Save it with np.savez(file, NAME=array).")
    if not start.startswith(_ZIP):
        records = _read_records(file)
        return _dealt(file, entries, lambda entry: _batches(records, entry))
    arrays = _read_arrays(file)
    known = dict.fromkeys(source.name for entry in entries for source in entry.inputs)
    for name in arrays:
        if name not in known:
            raise ValueError(
                f"It has an array {name!r}, but the model's inputs are "
                f"{', '.join(map(repr, known))}. Name each array, as in np.savez(file, NAME=array)."
            )
    return _dealt(file, entries, lambda entry: [_by_name(arrays, entry)], arrays)


def _dealt(
    file: Location,
    entries: Sequence[Entry],
    calls_of: Callable[[Entry], list[Inputs]],
    names: Iterable[str] = (),
) -> list[Sample]:
    """The calls of each entry that the file suits. There must be one, and one for each name."""
    samples, reasons = [], {}
    for entry in entries:
        try:
            samples += [Sample(entry, inputs, file) for inputs in calls_of(entry)]
        except _Mismatch as mismatch:
            reasons[entry] = f"For {entry.name}, {mismatch}"
    unused = set(names) - {source.name for sample in samples for source in sample.inputs}
    if unused or not samples:
        meant = [entry for entry in reasons if any(s.name in unused for s in entry.inputs)]
        raise ValueError(" ".join(reasons[entry] for entry in meant or reasons))
    return samples


def _read_arrays(file: Location) -> dict[str, np.ndarray]:
    try:
        with np.load(io.BytesIO(file.read_bytes()), allow_pickle=False) as arrays:
            return {name.removesuffix(":0"): np.asarray(arrays[name]) for name in arrays}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise ValueError(
                "It holds Python objects, and reading those could run any code. Save text as an "
                "array of str, and serialised examples in a TFRecord file."
            ) from None
        raise ValueError(f"It is a truncated or corrupt .npz ({error}).") from None


def _by_name(arrays: Mapping[str, np.ndarray], entry: Entry) -> Inputs:
    if missing := [source.name for source in entry.inputs if source.name not in arrays]:
        raise _Mismatch(f"it has no array named {' or '.join(map(repr, missing))}.")
    for source in entry.inputs:
        shape, wanted = arrays[source.name].shape, tf.TensorShape(source.value.shape)
        if not wanted.is_compatible_with(shape):
            raise _Mismatch(
                f"{source.name!r} has the shape {list(shape)}, but the input has "
                f"{wanted.as_list()}."
            )
    return {source: _as_dtype(arrays[source.name], source) for source in entry.inputs}


def _as_dtype(array: np.ndarray, source: Source) -> np.ndarray:
    """NumPy's defaults are 64 bits wide, so floats are rounded, and integers narrowed if exact."""
    dtype, kind = source.value.dtype, array.dtype.kind
    if kind not in _kinds(dtype):
        advice = " An .npz cannot hold bfloat16: save it as float32." if kind == "V" else ""
        raise _Mismatch(
            f"{source.name!r} has the dtype {array.dtype}, but the input has {dtype.name}.{advice}"
        )
    if dtype == tf.string:
        return np.asarray(np.char.encode(array, "utf-8") if kind == "U" else array, object)
    converted = array.astype(dtype.as_numpy_dtype)
    if dtype.is_integer and not np.array_equal(converted, array):
        raise _Mismatch(f"{source.name!r} has numbers that do not fit in {dtype.name}.")
    return converted


def _kinds(dtype: tf.DType) -> str:
    """NumPy's letters for the kinds of array that an input of this dtype takes."""
    if dtype.is_complex:
        return "iufc"
    if dtype.is_floating:
        return "iuf"
    if dtype.is_integer:
        return "iu"
    return {tf.string: "SU", tf.bool: "b"}.get(dtype, "")


def _read_records(file: Location) -> list[bytes]:
    """The first records. A file does not say how it is compressed, but only one way reads it."""
    for compression in ("", "GZIP", "ZLIB"):
        records: list[bytes] = []
        dataset = tf.data.TFRecordDataset(str(file), compression).take(MAX_RECORDS)
        try:
            records.extend(dataset.as_numpy_iterator())  # Keeps those before an error.
            is_whole = len(records) == MAX_RECORDS or _ends_with(file, records, compression)
        except (tf.errors.DataLossError, zlib.error):
            is_whole = False
        if records and not is_whole:
            raise ValueError(f"It is truncated or corrupt after {len(records)} record(s).")
        if records:
            return records
    raise ValueError(
        "It has no whole record: it is empty, truncated, or neither an .npz nor a TFRecord file."
    )


def _ends_with(file: Location, records: Sequence[bytes], compression: str) -> bool:
    """Whether nothing follows these records. TensorFlow takes part of a header for the end."""
    if not records:
        return False
    data = file.read_bytes()
    if compression:
        data = zlib.decompress(data, wbits=32 + zlib.MAX_WBITS)  # Either kind of header.
    return len(data) <= sum(len(record) + _RECORD_FRAME for record in records)


def _batches(records: Sequence[bytes], entry: Entry) -> list[Inputs]:
    """The records in the input's shape. One unknown size is the batch, and any others are 1."""
    source, *others = entry.inputs
    if others or source.value.dtype != tf.string:
        listed = ", ".join(f"{each.name!r} ({each.value.dtype.name})" for each in entry.inputs)
        raise _Mismatch(
            f"records need one input of strings, but it takes {listed}. Give those in an .npz."
        )
    shape = [None] if source.value.shape is None else list(source.value.shape)
    row = math.prod(size or 1 for size in shape)
    if len(records) < row:
        raise _Mismatch(
            f"{source.name!r} takes {row} records at once, but {len(records)} were read."
        )
    usable = np.array(records[: len(records) // row * row], object)
    count = row * _BATCH if None in shape else row
    sizes = [size or 1 for size in shape]
    if None in shape:
        sizes[shape.index(None)] = -1
    return [{source: usable[i : i + count].reshape(sizes)} for i in range(0, len(usable), count)]
