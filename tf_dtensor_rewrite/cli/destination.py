"""Guards the paths that the command writes, and makes each appear whole or not at all."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path


def check(source: Path, targets: Mapping[str, Path], *, overwrite: bool) -> None:
    """Refuses, before any work is done, paths that would destroy something.

    Args:
        targets: The paths to be written, by their flags.
    """
    for flag, path in targets.items():
        if _holds(path, source) or _holds(source, path):
            raise ValueError(
                f"{flag}={path} is the input, holds it or lies inside it. The input is never "
                "changed: choose another path."
            )
        if _holds(path, Path.cwd()) and flag != "--dump_dir":
            raise ValueError(f"{flag}={path} would replace the working directory. Name a new path.")
        is_free = not os.path.lexists(path) or (flag == "--dump_dir" and not os.listdir(path))
        if not (is_free or overwrite):
            raise ValueError(f"{flag}={path} already exists. Add --overwrite to replace it.")
        if path.is_dir() and flag != "--dump_dir" and (flag != "--output" or source.is_file()):
            raise ValueError(f"{flag}={path} is a directory. Name a file.")
        parent = next(filter(Path.exists, path.absolute().parents))
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise ValueError(f"Cannot write {flag}={path}: {parent} is not a writable directory.")
    for (flag, path), (other, inner) in itertools.permutations(targets.items(), 2):
        may_hold = flag == "--dump_dir" or (other == "--report" and source.is_dir())
        if _holds(path, inner) and not (may_hold and not _holds(inner, path)):
            raise ValueError(f"{flag}={path} would replace {other}={inner}. Choose another path.")


def _holds(outer: Path, inner: Path) -> bool:
    """Whether `inner` is `outer` or lies inside it, through any links."""
    inner = inner.resolve()
    return inner.is_relative_to(outer.resolve()) or (
        outer.exists() and any(p.exists() and p.samefile(outer) for p in (inner, *inner.parents))
    )


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if nothing goes wrong."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
        new, old = Path(scratch, f"new{path.suffix}"), Path(scratch, "old")
        yield new
        try:
            if path.exists() and new.is_dir():  # A rename replaces only a file by a file.
                path.rename(old)
            new.replace(path)
        finally:
            if old.exists() and not path.exists():
                old.rename(path)
