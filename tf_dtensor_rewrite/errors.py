"""The errors that refuse a user's input. All of them are ValueErrors."""

import difflib
from collections.abc import Iterable


class _Refusal(ValueError):
    ag_pass_through = True  # Or AutoGraph would raise a StagingError in its place.


class LayoutError(_Refusal):
    """A layout is malformed, or does not fit the tensor that it is given to."""


class MeshError(_Refusal):
    """A mesh is malformed, lacks its devices, or meets another mesh in one op."""


class UnsupportedError(_Refusal):
    """The program holds something that cannot be partitioned."""


class MemoryLimitError(LayoutError):
    """No plan fits `Config.memory_limit`.

    Attributes:
        least_bytes: The peak of the smallest plan that was found.
    """

    def __init__(self, message: str, least_bytes: int = 0) -> None:
        super().__init__(message)
        self.least_bytes = least_bytes


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to a misspelt one, or nothing."""
    nearest = difflib.get_close_matches(name, list(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
