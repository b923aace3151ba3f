"""Runs the old model and the new on the same inputs, and refuses a difference."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_dtensor_rewrite.cli.gist import gist
from tf_dtensor_rewrite.cli.location import Location
from tf_dtensor_rewrite.cli.matching import pinning_advice
from tf_dtensor_rewrite.cli.model import Entry, Inputs, Model, Runner, Source
from tf_dtensor_rewrite.cli.verify_inputs import Sample

MAX_INPUT_SIZE = 1 << 28

_UNKNOWN_SIZES = (2, 3)
# Integers are often indices. The widest range that the old model takes reaches the most blocks.
_INTEGER_RANGES = (50_000, 10_000, 1000, 300, 100, 30, 10, 2, 1)
_TOLERANCES = {tf.bfloat16: 5e-2, tf.float16: 1e-2}
_TOLERANCE = 1e-3


class _Case(NamedTuple):
    """One call of the old model.

    Attributes:
        file: Where the inputs came from, or None if they are random.
        expected: None if the model refused them. It may have changed its state all the same.
        refusal: Why it did.
    """

    entry: Entry
    inputs: Inputs
    file: Location | None
    expected: Mapping[str, np.ndarray] | None
    refusal: str = ""


def verify(model: Model, converted: Location, samples: Sequence[Sample]) -> str:
    """Returns a summary. The two models are loaded in turn, never together."""
    cases = _cases(model.entries, samples, model.runner(model.path))
    tolerances = {entry: _tolerance(entry) for entry in model.entries}
    run, worst = model.runner(converted), 0.0
    for entry, inputs, _, expected, _ in cases:
        try:
            found = run(entry, inputs)
        except tf.errors.OpError as error:
            if expected is None:
                continue
            raise ValueError(f"--verify: the converted {entry.name} fails: {gist(error)}") from None
        for name, want in (expected or {}).items():
            error_size = _difference(np.asarray(found[name]), np.asarray(want))
            if not error_size <= tolerances[entry]:
                raise ValueError(
                    f"--verify: the output {name!r} of {entry.name} differs from the original's, "
                    f"by {error_size:.2g} of its largest value, so nothing was written. A model "
                    "that draws unseeded random numbers cannot be verified."
                )
            worst = max(worst, error_size)
    return _summary(cases, worst)


def _tolerance(entry: Entry) -> float:
    """That of the coarsest dtype that the model computes in, whatever it returns."""
    graph_def = entry.graph_def
    bodies = (graph_def.node, *(function.node_def for function in graph_def.library.function))
    used = {node.attr["T"].type for nodes in bodies for node in nodes if "T" in node.attr}
    return next((t for d, t in _TOLERANCES.items() if d.as_datatype_enum in used), _TOLERANCE)


def _cases(entries: Sequence[Entry], samples: Sequence[Sample], run: Runner) -> list[_Case]:
    """Calls the old model on the samples, and on random inputs where it takes none of those.

    A file may suit a signature by its types alone, as examples suit one that takes plain text. So
    one signature may refuse a file, as long as another takes it.
    """
    cases: list[_Case] = []
    taken: set[Location | None] = set()
    rng = np.random.default_rng(0)
    for entry in entries:  # In their order, since an initialiser must come first.
        own = [_call(run, entry, each.inputs, each.file) for each in samples if each.entry is entry]
        refused = [case for case in own if case.expected is None]
        files = {case.file for case in own} - {case.file for case in refused}
        cases += own
        taken |= files
        try:
            cases += [] if files else _random_cases(entry, run, rng)
        except ValueError:
            if refused:
                raise _refusal_of_file(refused[0]) from None
            raise
    for case in cases:
        if case.file and case.file not in taken and case.expected is None:
            raise _refusal_of_file(case)
    return cases


def _refusal_of_file(case: _Case) -> ValueError:
    return ValueError(
        f"--verify_inputs={case.file}: the original {case.entry.name} does not run on these "
        f"inputs ({case.refusal})."
    )


def _call(run: Runner, entry: Entry, inputs: Inputs, file: Location | None = None) -> _Case:
    try:
        return _Case(entry, inputs, file, run(entry, inputs))
    except tf.errors.OpError as error:
        return _Case(entry, inputs, file, None, gist(error))


def _random_cases(entry: Entry, run: Runner, rng: np.random.Generator) -> Iterator[_Case]:
    is_static = all(source.value.is_static for source in entry.inputs)
    has_integers = any(source.value.dtype.is_integer for source in entry.inputs)
    for unknown in _UNKNOWN_SIZES[: 1 if is_static else None]:
        for high in _INTEGER_RANGES if has_integers else _INTEGER_RANGES[:1]:
            inputs = {source: _draw(source, unknown, high, rng) for source in entry.inputs}
            case = _call(run, entry, inputs)
            yield case
            if case.expected is not None:
                break
        else:
            advice = "" if is_static else f", or {pinning_advice(entry.inputs)}"
            raise ValueError(
                f"--verify: the original {entry.name} does not run on random inputs "
                f"({case.refusal}). Give it real ones with --verify_inputs=FILE{advice}."
            )


def _summary(cases: Sequence[_Case], worst: float) -> str:
    compared = [(case.entry, case.file) for case in cases if case.expected is not None]
    lines = [
        f"Verified {len(compared)} call(s): outputs match, to {worst:.1g} of their largest value."
    ]
    for (entry, file), count in collections.Counter(compared).items():
        lines.append(f"  {count} of {entry.name}, on {file or 'seeded random inputs'}")
    return "\n".join(lines)


def _draw(source: Source, unknown: int, high: int, rng: np.random.Generator) -> np.ndarray:
    value, dtype = source.value, source.value.dtype
    if value.shape is None:
        raise ValueError(f"--verify needs the rank of {source.name!r}: {pinning_advice([source])}.")
    if value.size > MAX_INPUT_SIZE:
        raise ValueError(f"--verify takes inputs of at most {MAX_INPUT_SIZE:,} elements.")
    shape = [unknown if size is None else size for size in value.shape]
    if dtype.is_floating or dtype.is_complex:
        return np.asarray(rng.normal(size=shape), dtype.as_numpy_dtype)
    numbers = np.asarray(rng.integers(0, min(high, dtype.max) if dtype.is_integer else 2, shape))
    return numbers.astype(bytes if dtype == tf.string else dtype.as_numpy_dtype)


def _difference(got: np.ndarray, want: np.ndarray) -> float:
    """The largest error, as a share of the largest value. What is not a finite float must match."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return np.inf
    if want.dtype.kind in "iubOS":
        return 0.0 if np.array_equal(got, want) else np.inf
    got, want = got.astype(complex), want.astype(complex)
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return np.inf
    scale = max(np.abs(want[finite]).max(initial=0), np.finfo(np.float32).tiny)
    return float(np.abs(got[finite] - want[finite]).max(initial=0) / scale)
