"""Makes an output appear whole or not at all: it is written beside its place, and then moved in.

On a local file system, the move is a rename. An object store has none: it copies each file and then
deletes it, and can fail anywhere in between. So there a SavedModel is moved file by file:

1. The old model's files move aside, its graph first. What is left is no longer a model.
2. The new files move in, the graph last. Only then is there a model again.
3. The old files are deleted.

If a move fails, those before it are undone. If that fails too, or the process is killed, the old
files stay in a directory named `NAME.old.partial-...`.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from tf_dtensor_rewrite.cli.destination import GRAPH_FILES, check_replaceable, is_model_file
from tf_dtensor_rewrite.cli.location import Location

_Move = tuple[Location, Location]


@contextlib.contextmanager
def staged(path: Location, *, overwrite: bool) -> Iterator[Location]:
    """Yields a path to write to, which takes the place of `path` if nothing goes wrong."""
    path = path.resolve()
    is_bucket = bool(path.scheme) and len(path.path.parts) == 1 and path.is_dir()
    home = path if is_bucket else path.parent  # There is no room beside a bucket.
    scratch = home / f".partial-{uuid.uuid4().hex[:12]}"
    new, aside = scratch / f"new{path.suffix}", home / f"{path.name}.old{scratch.name}"
    try:
        scratch.mkdir()
        yield new
        # A conversion can take long, and meanwhile something may have been put there.
        check_replaceable(str(path), path, new.is_dir(), overwrite, ignored=scratch)
        if path.local is None:
            _replace_by_moves(path, new, aside)
        elif path.is_dir():
            _replace_directory(path.local, Path(new.path), Path(aside.path))
        else:
            new.rename(path)
    finally:
        with contextlib.suppress(OSError):  # It would hide an error that says more.
            scratch.remove()


def _replace_directory(path: Path, new: Path, aside: Path) -> None:
    """A rename cannot replace a full directory, so the old one steps aside until the new is in."""
    _keep_other_files(path, new)
    try:
        path.rename(aside)
        new.rename(path)
    finally:
        if not path.exists():
            aside.rename(path)
        elif not new.exists():
            shutil.rmtree(aside)


def _keep_other_files(old: Path, new: Path) -> None:
    """Gives the new model's directory all that the old one holds besides its model."""

    def superseded(folder: str, names: list[str]) -> Iterator[str]:
        for name in names:
            relative = Path(folder, name).relative_to(old)
            is_folder = (old / relative).is_dir() and not (old / relative).is_symlink()
            if not is_folder and (is_model_file(relative) or (new / relative).exists()):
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


def _replace_by_moves(path: Location, new: Location, aside: Location) -> None:
    if new.is_dir():
        arriving = sorted(new.files(), key=_is_graph)
        present = path.files() if path.is_dir() else []
        leaving = [file for file in present if is_model_file(file) or file in arriving]
        leaving.sort(key=_is_graph, reverse=True)
        moves = [(path / file, aside / file) for file in leaving]
        moves += [(new / file, path / file) for file in arriving]
    else:
        moves = [(path, aside / path.name)] if path.is_file() else []
        moves.append((new, path))
    begun: list[_Move] = []
    try:
        for source, target in moves:
            begun.append((source, target))
            source.rename(target)
    except BaseException as failure:
        try:
            _undo(begun)
        except OSError:
            raise OSError(
                f"{failure} The move into {path} could not be undone either. The old files that "
                f"are missing there lie in {aside}."
            ) from None
        aside.remove()
        raise
    aside.remove()


def _undo(moves: Sequence[_Move]) -> None:
    """Takes moves back. The last may have stopped at any point: its source is whole, or gone."""
    for source, target in reversed(moves):
        if not source.is_file():
            target.rename(source)
        elif target.is_file():
            target.remove()


def _is_graph(file: PurePath) -> bool:
    return file.as_posix() in GRAPH_FILES
