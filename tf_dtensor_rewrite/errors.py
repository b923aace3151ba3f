"""The errors that refuse a user's input. All of them are ValueErrors."""

import difflib
from collections.abc import Iterable


class LayoutError(ValueError):
    """A layout is malformed, or does not fit the tensor that it is given to."""


class MeshError(ValueError):
    """A mesh is malformed, lacks its devices, or meets another mesh in one op."""


class UnsupportedError(ValueError):
    """The program holds something that cannot be partitioned."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to a misspelt one, or nothing."""
    nearest = difflib.get_close_matches(name, list(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
