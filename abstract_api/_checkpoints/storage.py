"""Where files are: a folder on this machine, or one that fsspec reaches."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import IO, Any
from urllib.parse import quote, unquote, urlsplit

from abstract_api._core.atomic import replacing, sync_folder
from abstract_api.errors import ArgumentError, UnsupportedError

Path = str | os.PathLike[str]
Options = Mapping[str, Any] | None


class Storage(ABC):
    """What a checkpoint needs of a file system. Paths are in the file system's own form."""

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
    def open(self, path: str) -> IO[bytes]:
        """A seekable file that reads no further than it is asked to."""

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

    def open(self, path: str) -> IO[bytes]:
        return open(path, "rb", buffering=0)

    @contextlib.contextmanager
    def writing(self, folder: str) -> Iterator[None]:
        os.makedirs(folder or ".", exist_ok=True)
        with contextlib.ExitStack() as stack:
            if sys.platform != "win32":
                import fcntl

                with contextlib.suppress(OSError):  # Network file systems may have no such lock.
                    descriptor = os.open(folder or ".", os.O_RDONLY)
                    stack.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                    # Closing is not enough: a process forked meanwhile shares the descriptor.
                    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            yield

    def replacing(self, path: str, tag: str) -> AbstractContextManager[IO[bytes]]:
        return replacing(path, tag)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
            sync_folder(os.path.dirname(path) or ".")


class Remote(Storage):
    """An fsspec file system."""

    def __init__(self, system: Any) -> None:
        self._system = system

    def split(self, path: str) -> tuple[str, str]:
        if not _on_web(path):
            folder, _, name = path.rpartition("/")
            return folder, name
        url = urlsplit(path)
        folder, _, name = url.path.rpartition("/")
        return url._replace(path=folder).geturl(), unquote(name)

    def join(self, folder: str, name: str) -> str:
        if not _on_web(folder):
            return f"{folder.rstrip('/')}/{name}"
        url = urlsplit(folder)
        return url._replace(path=f"{url.path.rstrip('/')}/{quote(name)}").geturl()

    def is_folder(self, path: str) -> bool | None:
        return None if _on_web(path) else bool(self._system.isdir(path))

    def names(self, folder: str) -> list[str]:
        if _on_web(folder):
            return []
        try:
            paths = self._system.ls(folder, detail=False)
        except OSError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def open(self, path: str) -> IO[bytes]:
        from fsspec.implementations.cached import CachingFileSystem

        # A cache reads in blocks of its own, and takes no such option.
        options = {} if isinstance(self._system, CachingFileSystem) else {"cache_type": "none"}
        try:
            file: IO[bytes] = self._system.open(path, "rb", **options)
        except FileNotFoundError as error:
            # fsspec reports any failed request as a missing file, even a refused connection.
            cause = error.__cause__ if _on_web(path) else None
            if cause is None or getattr(cause, "status", None) == 404:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path) from error
            raise OSError(f"cannot read {path!r}: {cause!s:.200}") from cause
        try:
            if file.seek(0, os.SEEK_END) > 1:
                file.seek(1)
                file.read(1)
            file.seek(0)
        except ValueError:
            file.close()
            raise UnsupportedError(
                f"cannot read parts of {path!r}: its server does not take range requests. Put "
                "`simplecache::` before the URL to download each file whole."
            ) from None
        return file

    @contextlib.contextmanager
    def writing(self, folder: str) -> Iterator[None]:
        if _on_web(folder):
            raise UnsupportedError(f"cannot save in {folder!r}: HTTP is for reading only")
        self._system.makedirs(folder, exist_ok=True)
        yield

    @contextlib.contextmanager
    def replacing(self, path: str, tag: str) -> Iterator[IO[bytes]]:
        # Closing an fsspec file publishes it, even after an error and half written.
        temporary = self.join(self.split(path)[0], f".{tag}{os.urandom(8).hex()}.tmp")
        try:
            with self._system.open(temporary, "wb") as file:
                yield file
            self._system.mv(temporary, path)
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(temporary)
            raise

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.rm_file(path)


def _on_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def path_text(path: Path) -> str:
    """`path`, which is checked to be one, as a string."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ArgumentError(f"a checkpoint's path is a str or an os.PathLike, not {path!r:.80}")
    return os.fsdecode(path)


def storage_of(path: str, options: Options) -> tuple[Storage, str]:
    """The storage that a path or a URL is in, and its path there."""
    if "://" not in path:
        if options:
            raise ArgumentError(f"storage_options are for a URL, and {path!r} is a local path")
        return Disk(), path
    from fsspec.core import url_to_fs
    from fsspec.implementations.local import LocalFileSystem

    try:
        system, inner = url_to_fs(path, **(options or {}))
    except (ImportError, ValueError) as error:
        raise UnsupportedError(f"fsspec cannot open {path!r}: {error}") from error
    return Disk() if isinstance(system, LocalFileSystem) else Remote(system), inner
