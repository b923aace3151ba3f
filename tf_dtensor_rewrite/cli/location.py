"""A path on any file system that TensorFlow knows: a local one, or a URL such as gs://bucket/model.

It is read and written through `tf.io.gfile`, under the names that `pathlib` uses.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePath, PurePosixPath

import tensorflow as tf

from tf_dtensor_rewrite.cli.gist import gist

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9.]*://")


@dataclasses.dataclass(frozen=True)
class Location:
    """A file or a directory, which need not exist. What cannot be done to it raises OSError.

    Attributes:
        scheme: As "gs://", or empty for a local path.
        path: What follows the scheme.
    """

    scheme: str
    path: PurePath

    @staticmethod
    def of(text: str | os.PathLike[str]) -> Location:
        text = os.fspath(text)
        match = _SCHEME.match(text)
        if match is None:
            return Location._local(Path(text).expanduser())
        rest = text[match.end() :]
        if match[0] == "file://":  # TensorFlow ignores the host, and so must the guards on outputs.
            return Location._local(Path("/", rest.partition("/")[2]))
        return Location(match[0], PurePosixPath(rest))

    @staticmethod
    def _local(path: Path) -> Location:
        """gfile would cancel `link/..`, where the operating system follows the link."""
        return Location("", path.resolve() if ".." in path.parts else path)

    def __str__(self) -> str:
        return f"{self.scheme}{self.path}"

    def __truediv__(self, name: str | PurePath) -> Location:
        return Location(self.scheme, self.path / name)

    @property
    def local(self) -> Path | None:
        """For what only a local file system has: links, pipes and permissions."""
        return None if self.scheme else Path(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def suffix(self) -> str:
        return self.path.suffix

    @property
    def parent(self) -> Location:
        return Location(self.scheme, self.path.parent)

    def absolute(self) -> Location:
        return Location("", self.local.absolute()) if self.local else self

    def resolve(self) -> Location:
        """The same place, by an absolute path without links."""
        return Location("", self.local.resolve()) if self.local else self

    def exists(self) -> bool:
        with self._access("look for") as name:
            return bool(tf.io.gfile.exists(name))

    def is_dir(self) -> bool:
        with self._access("look for") as name:  # gfile.isdir takes any error for a no.
            return self.exists() and bool(tf.io.gfile.stat(name).is_directory)

    def is_file(self) -> bool:
        """Whether it is a regular file."""
        return self.local.is_file() if self.local else self.exists() and not self.is_dir()

    def children(self) -> list[Location]:
        """What a directory holds, in the order of the names."""
        with self._access("list") as name:
            listed = [self / child for child in sorted(tf.io.gfile.listdir(name))]
        # ram:// goes by prefixes: beside "assets.extra", it lists an ".extra" in "assets".
        return [child for child in listed if self.local or child.exists()]

    def files(self) -> list[PurePath]:
        """The files at any depth of a directory, relative to it. Links are followed."""
        found = []
        for child in self.children():
            inner = child.files() if child.is_dir() else [PurePath()]
            found += [child.name / file for file in inner]
        return found

    def read_bytes(self) -> bytes:
        if self.local and not self.is_file():  # For gfile, a pipe is an empty file.
            return self.local.read_bytes()
        with self._access("read") as name, tf.io.gfile.GFile(name, "rb") as file:
            return bytes(file.read())

    def head(self, count: int) -> bytes:
        """The first bytes of a regular file."""
        with self._access("read") as name, tf.io.gfile.GFile(name, "rb") as file:
            return bytes(file.read(count))

    def write_bytes(self, data: bytes) -> None:
        with self._access("write") as name, tf.io.gfile.GFile(name, "wb") as file:
            file.write(data)

    def write_text(self, text: str) -> None:
        self.write_bytes(text.encode())

    def mkdir(self) -> None:
        """Makes the directory, and any that it lies in."""
        with self._access("make") as name:
            tf.io.gfile.makedirs(name)

    def copy(self, target: Location) -> None:
        """Copies a file, over any that is there."""
        target.parent.mkdir()
        with self._access("copy") as name:
            tf.io.gfile.copy(name, os.fsencode(str(target)), overwrite=True)

    def rename(self, target: Location) -> None:
        """Moves a file, over any that is there. An object store copies it, and then deletes it."""
        target.parent.mkdir()
        with self._access("move") as name:
            tf.io.gfile.rename(name, os.fsencode(str(target)), overwrite=True)

    def remove(self) -> None:
        """Deletes a file, a link, or a directory with all that it holds, if there is one."""
        is_link = self.local is not None and self.local.is_symlink()
        if is_link or self.is_file():
            with self._access("delete") as name:
                tf.io.gfile.remove(name)
        elif self.is_dir():
            for child in reversed(self.children()):  # Alone, rmtree would follow links.
                child.remove()
            # In an object store, a directory may have gone with the last of its files.
            with self._access("delete") as name, contextlib.suppress(tf.errors.NotFoundError):
                tf.io.gfile.rmtree(name)

    @contextlib.contextmanager
    def _access(self, action: str) -> Iterator[bytes]:
        """Yields the name for gfile, as bytes since a local one need not be UTF-8."""
        try:
            yield os.fsencode(str(self))
        except tf.errors.OpError as error:
            raise OSError(f"Cannot {action} {self}: {gist(error)}") from None
