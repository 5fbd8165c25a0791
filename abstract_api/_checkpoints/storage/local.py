"""What a checkpoint needs of a file system, and this machine's own."""

from __future__ import annotations

import contextlib
import os
import sys
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import IO

from abstract_api._checkpoints.storage.files import DiskFile, File
from abstract_api._checkpoints.storage.folder_lock import locked
from abstract_api._support.atomic import replacing, sync_folder


class Forbidden(PermissionError):
    """A store refuses a file. S3 and its like say that of absent ones too."""


class Storage(ABC):
    """A file system. Paths are in its own form."""

    @abstractmethod
    def split(self, path: str) -> tuple[str, str]:
        """The folder and the name."""

    @abstractmethod
    def join(self, folder: str, name: str) -> str:
        """The path of a name in a folder."""

    @abstractmethod
    def is_folder(self, path: str) -> bool | None:
        """Whether `path` is a folder, or None if only trying can tell."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """What is in a folder, sorted. It is empty if the folder cannot be listed."""

    @abstractmethod
    def open(self, path: str) -> File:
        """A file, for reading."""

    @abstractmethod
    def writing(self, folder: str) -> AbstractContextManager[None]:
        """Make the folder, and where that is possible, keep other writers out of it."""

    @abstractmethod
    def replacing(self, path: str, tag: str) -> AbstractContextManager[IO[bytes]]:
        """A file that appears at `path` whole or not at all. Until then, `tag` is in its name."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Remove a file, if it is there."""


class Disk(Storage):
    """This machine's files. Going around fsspec keeps `::`, `*` and `[` plain characters."""

    def split(self, path: str) -> tuple[str, str]:
        return os.path.split(path)

    def join(self, folder: str, name: str) -> str:
        return os.path.join(folder, name)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(folder or "."))
        except OSError:
            return []

    def open(self, path: str) -> File:
        return DiskFile(path)

    def writing(self, folder: str) -> AbstractContextManager[None]:
        os.makedirs(folder or ".", exist_ok=True)
        return contextlib.nullcontext() if sys.platform == "win32" else locked(folder or ".")

    def replacing(self, path: str, tag: str) -> AbstractContextManager[IO[bytes]]:
        # A link's target belongs to another checkpoint, or to a cache that names it by its hash.
        return replacing(path, tag, follow_link=False)

    def remove(self, path: str) -> None:
        if os.path.lexists(path):
            with contextlib.suppress(FileNotFoundError):  # A signal handler's save removed it.
                os.unlink(path)
            sync_folder(os.path.dirname(path) or ".")
