"""The table of samples that `test_sweep.py` runs: one module for each family of rules."""

import dataclasses
from collections.abc import Callable

SAMPLES = {}


@dataclasses.dataclass(frozen=True)
class Sample:
    ops: tuple
    fn: Callable
    inputs: tuple
    tol: float


def sample(ops, fn, *inputs, tol=1e-4, name=""):
    """Adds a function that exercises the rules of these op types, parted by spaces.

    The sweep chooses the inputs' layouts. Give them sizes that 2, 3 and 4 do not all divide.
    """
    key = name or ops.split()[0]
    assert key not in SAMPLES, f"two samples are named {key}"
    SAMPLES[key] = Sample(tuple(ops.split()), fn, inputs, tol)
