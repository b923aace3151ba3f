"""Guards the paths that the command writes, and makes each appear whole or not at all.

The command never changes what it reads, and replaces nothing without --overwrite. Even then it
replaces only a file by a file and a SavedModel by a SavedModel, and keeps any other files that lie
in the old model's directory.
"""

import contextlib
import fnmatch
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

_GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
_MODEL_FILES = (
    *_GRAPH_FILES,
    "fingerprint.pb",
    "keras_metadata.pb",
    "debug/saved_model_debug_info.pb",
    "variables/variables.index",
    "variables/variables.data-?????-of-?????",
)
"""What belongs to one SavedModel alone, and would be wrong beside another."""
_MODEL_FOLDERS = ("variables", "assets", "assets.extra")


def check(
    source: Path, flag_files: Sequence[Path], targets: Mapping[str, Path], *, overwrite: bool
) -> None:
    """Refuses, before any work is done, paths that would destroy something.

    Args:
        targets: The paths to be written, by their flags.
    """
    inputs = [source, *filter(Path.is_symlink, source.rglob("*") if source.is_dir() else ())]
    for flag, given in targets.items():
        what, path = f"{flag}={given}", given.resolve()
        if any(_holds(path, each) or _holds(each, path) for each in inputs):
            raise ValueError(
                f"{what} is the input, holds it or lies inside it. The input is never changed: "
                "choose another path."
            )
        if any(_holds(file, path) for file in flag_files):
            raise ValueError(f"{what} is a flag file that this run reads. Choose another path.")
        if flag != "--dump_dir" and _holds(path, Path.cwd()):
            raise ValueError(f"{what} would replace the working directory. Name a new path.")
        if flag == "--dump_dir":
            _check_dump_dir(what, path, overwrite)
        else:
            _check_replaceable(what, path, flag == "--output" and source.is_dir(), overwrite)
        parent = next(filter(Path.exists, path.parents), path)
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise ValueError(f"Cannot write {what}: {parent} is not a writable directory.")
    for (flag, path), (other, inner) in itertools.permutations(targets.items(), 2):
        if _holds(path, inner) and not _may_hold(flag, path, other, inner, source):
            raise ValueError(f"{flag}={path} would replace {other}={inner}. Choose another path.")


def _check_dump_dir(what: str, path: Path, overwrite: bool) -> None:
    if path.exists() and not path.is_dir():
        raise ValueError(f"{what} is a file. Name a directory.")
    if path.exists() and os.listdir(path) and not overwrite:
        raise ValueError(f"{what} already exists. Add --overwrite to replace the graphs in it.")


def _check_replaceable(what: str, path: Path, is_model: bool, overwrite: bool) -> None:
    """Refuses to put a SavedModel, or else a file, in the place of anything but one of its kind."""
    if not path.exists():
        return
    if is_model and not path.is_dir():
        raise ValueError(f"{what} is a file, but a SavedModel is a directory. Name a new path.")
    if is_model and os.listdir(path) and not any((path / f).is_file() for f in _GRAPH_FILES):
        raise ValueError(
            f"{what} holds files but no SavedModel, so not even --overwrite replaces it. Name a "
            "new directory, such as one inside it."
        )
    if not is_model and not path.is_file():
        kind = "a directory" if path.is_dir() else "not a regular file"
        raise ValueError(f"{what} is {kind}. Name a file.")
    if not overwrite:
        raise ValueError(f"{what} already exists. Add --overwrite to replace it.")


def _may_hold(flag: str, outer: Path, other: str, inner: Path, source: Path) -> bool:
    """Whether one target may lie inside another: any in the dumps, and a report in the model."""
    if _holds(inner, outer):
        return False
    if flag == "--output" and other == "--report" and source.is_dir():
        name = Path(os.path.relpath(inner.resolve(), outer.resolve())).parts[0]
        return name not in (*_MODEL_FILES, *_MODEL_FOLDERS)
    return flag == "--dump_dir"


def _holds(outer: Path, inner: Path) -> bool:
    """Whether `inner` is `outer` or lies inside it, through any links."""
    outer, inner = outer.resolve(), inner.resolve()
    return inner.is_relative_to(outer) or (
        outer.exists() and any(p.exists() and p.samefile(outer) for p in (inner, *inner.parents))
    )


@contextlib.contextmanager
def staged(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if nothing goes wrong."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
        new = Path(scratch, f"new{path.suffix}")
        yield new
        # A conversion can take long, and meanwhile something may have been put there.
        _check_replaceable(str(path), path, new.is_dir(), overwrite)
        if path.is_dir():
            _keep_other_files(path, new)
            _replace_directory(path, new)
        else:
            new.replace(path)


def _keep_other_files(old: Path, new: Path) -> None:
    """Gives the new model's directory all that the old one holds besides its model."""

    def superseded(folder: str, names: list[str]) -> Iterator[str]:
        for name in names:
            relative = Path(folder, name).relative_to(old)
            is_folder = (old / relative).is_dir() and not (old / relative).is_symlink()
            is_models = any(fnmatch.fnmatch(relative.as_posix(), each) for each in _MODEL_FILES)
            if not is_folder and (is_models or (new / relative).exists()):
                yield name

    shutil.copytree(
        old,
        new,
        symlinks=True,
        ignore=lambda folder, names: set(superseded(folder, names)),
        copy_function=_link_or_copy,
        dirs_exist_ok=True,
    )


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # The file system has no hard links.
        shutil.copy2(source, target)


def _replace_directory(path: Path, new: Path) -> None:
    """A rename cannot replace a full directory, so the old one steps aside until the new is in."""
    aside = path.with_name(f"{path.name}.old{new.parent.name}")
    try:
        path.rename(aside)
        new.rename(path)
    finally:
        if not path.exists():
            aside.rename(path)
        elif not new.exists():
            shutil.rmtree(aside)
