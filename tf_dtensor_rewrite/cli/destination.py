"""Guards the paths that the command writes.

The command never changes what it reads, and replaces nothing without --overwrite. Even then it
replaces only a file by a file and a SavedModel by a SavedModel, and keeps any other files that lie
in the old model's directory.
"""

import fnmatch
import itertools
import os
from collections.abc import Mapping
from pathlib import Path, PurePath

from tf_dtensor_rewrite.cli.location import Location
from tf_dtensor_rewrite.cli.serving import SESSION_CONFIG

GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
_MODEL_FILES = (
    *GRAPH_FILES,
    SESSION_CONFIG,
    "fingerprint.pb",
    "keras_metadata.pb",
    "debug/saved_model_debug_info.pb",
    "variables/variables.index",
    "variables/variables.data-?????-of-?????",
)
"""What belongs to one SavedModel alone, and would be wrong beside another."""
_MODEL_FOLDERS = ("variables", "assets", "assets.extra")


def is_model_file(file: PurePath) -> bool:
    """Whether a file, given relative to a SavedModel's directory, is part of that model."""
    return any(fnmatch.fnmatch(file.as_posix(), pattern) for pattern in _MODEL_FILES)


def check(
    source: Location,
    read: Mapping[Location, str],
    targets: Mapping[str, Location],
    *,
    overwrite: bool,
) -> None:
    """Refuses, before any work is done, paths that would destroy something.

    Args:
        read: The other files that this run reads, each with what it is.
        targets: The paths to be written, by their flags.
    """
    inside = source.local.rglob("*") if source.local and source.is_dir() else ()
    inputs = [source, *(Location.of(each.absolute()) for each in inside if each.is_symlink())]
    for flag, given in targets.items():
        what, path = f"{flag}={given}", given.resolve()
        if any(_holds(path, each) or _holds(each, path) for each in inputs):
            raise ValueError(
                f"{what} is the input, holds it or lies inside it. The input is never changed: "
                "choose another path."
            )
        for file, kind in read.items():
            if _holds(file, path):
                raise ValueError(f"{what} is {kind} that this run reads. Choose another path.")
        if flag != "--dump_dir" and _holds(path, Location.of(Path.cwd())):
            raise ValueError(f"{what} would replace the working directory. Name a new path.")
        if flag == "--dump_dir":
            _check_dump_dir(what, path, overwrite)
        else:
            check_replaceable(what, path, flag == "--output" and source.is_dir(), overwrite)
        if path.local:
            _check_writable(what, path.local)
    for (flag, path), (other, inner) in itertools.permutations(targets.items(), 2):
        if _holds(path, inner) and not _may_hold(flag, path, other, inner, source):
            raise ValueError(f"{flag}={path} would replace {other}={inner}. Choose another path.")


def _check_writable(what: str, path: Path) -> None:
    parent = next(filter(Path.exists, path.parents), path)
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise ValueError(f"Cannot write {what}: {parent} is not a writable directory.")


def _check_dump_dir(what: str, path: Location, overwrite: bool) -> None:
    if path.exists() and not path.is_dir():
        raise ValueError(f"{what} is a file. Name a directory.")
    if path.exists() and path.children() and not overwrite:
        raise ValueError(f"{what} already exists. Add --overwrite to replace the graphs in it.")


def check_replaceable(
    what: str, path: Location, is_model: bool, overwrite: bool, ignored: Location | None = None
) -> None:
    """Refuses to put a SavedModel, or else a file, in the place of anything but one of its kind.

    Args:
        ignored: This run's own scratch directory, which may lie there.
    """
    if not path.exists():
        return
    held = [child for child in path.children() if child != ignored] if path.is_dir() else []
    if path.scheme and path.is_dir() and not held:  # An object store has no empty directories.
        return
    if is_model and not path.is_dir():
        raise ValueError(f"{what} is a file, but a SavedModel is a directory. Name a new path.")
    if held and is_model and not any((path / file).is_file() for file in GRAPH_FILES):
        raise ValueError(
            f"{what} holds files but no SavedModel, so not even --overwrite replaces it. Name a "
            "new directory, such as one inside it."
        )
    if not is_model and not path.is_file():
        kind = "a directory" if path.is_dir() else "not a regular file"
        raise ValueError(f"{what} is {kind}. Name a file.")
    if not overwrite:
        raise ValueError(f"{what} already exists. Add --overwrite to replace it.")


def _may_hold(flag: str, outer: Location, other: str, inner: Location, source: Location) -> bool:
    """Whether one target may lie inside another: any in the dumps, and a report in the model."""
    if _holds(inner, outer):
        return False
    if flag == "--output" and other == "--report" and source.is_dir():
        name = Path(os.path.relpath(inner.resolve().path, outer.resolve().path)).parts[0]
        return name not in (*_MODEL_FILES, *_MODEL_FOLDERS)
    return flag == "--dump_dir"


def _holds(outer: Location, inner: Location) -> bool:
    """Whether `inner` is `outer` or lies inside it, through any links."""
    if outer.local is None or inner.local is None:
        return outer.scheme == inner.scheme and inner.path.is_relative_to(outer.path)
    top, path = outer.local.resolve(), inner.local.resolve()
    return path.is_relative_to(top) or (
        top.exists() and any(p.exists() and p.samefile(top) for p in (path, *path.parents))
    )
