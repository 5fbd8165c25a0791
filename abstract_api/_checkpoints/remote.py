"""The file systems that fsspec reaches."""

from __future__ import annotations

import contextlib
import errno
import functools
import glob
import hashlib
import io
import os
from collections.abc import Callable, Iterator
from typing import IO, Any, cast
from urllib.parse import quote, unquote, urlsplit

from fsspec.caching import MMapCache
from fsspec.implementations.cached import CachingFileSystem
from fsspec.spec import AbstractBufferedFile

from abstract_api._checkpoints.storage import Storage
from abstract_api.errors import UnsupportedError


class Remote(Storage):
    """An fsspec file system."""

    def __init__(self, system: Any) -> None:
        self._system = system
        system.invalidate_cache()  # fsspec keeps listings, which others may have made stale.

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
        cached = isinstance(self._system, CachingFileSystem)
        # A cache reads in blocks of its own, and takes no such option.
        options = {} if cached else {"cache_type": "none"}
        checked = _on_web(path) and self._system.storage_options.get("check_files", True)
        try:
            version = self._version(path) if checked else None
            # fsspec's own check_files looks only at the URL of an HTTP file. A fragment is never
            # sent to the server, and gives each version its own place in the cache.
            address = f"{path}#{version}" if cached and version else path
            file = self._system.open(address, "rb", **options)
        except FileNotFoundError as error:
            # fsspec reports any failed request as a missing file, even a refused connection.
            cause = error.__cause__ if _on_web(path) else None
            if cause is None or getattr(cause, "status", None) == 404:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path) from error
            raise OSError(f"cannot read {path!r}: {cause!s:.200}") from cause
        try:
            size = file.seek(0, os.SEEK_END)
        except ValueError:
            file.close()
            raise _without_ranges(path) from None
        is_local_copy = not isinstance(file, AbstractBufferedFile)
        check = functools.partial(self._check, path, None if is_local_copy else version)
        return cast("IO[bytes]", _RemoteFile(path, file, size, check))

    def _version(self, url: str) -> str:
        """What tells the file that a server has now from others that it had at `url`."""
        system = self._system
        while isinstance(system, CachingFileSystem):
            system = system.fs
        info = system.info(url)
        identity = info.get("ETag") or info.get("Last-Modified"), info["size"]
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    def _check(self, url: str, version: str | None) -> None:
        if version is not None and self._version(url) != version:
            raise OSError("it was replaced on the server after it was opened. Open it again.")

    @contextlib.contextmanager
    def writing(self, folder: str) -> Iterator[None]:
        if _on_web(folder):
            raise UnsupportedError(f"cannot save in {folder!r}: HTTP is for reading only")
        if isinstance(self._system, CachingFileSystem):
            # The index says which shards to keep, and a cache may give an old one.
            raise UnsupportedError(
                f"cannot save in {folder!r} through a cache: give the URL without the part that "
                "ends in `cache::`"
            )
        self._system.makedirs(folder, exist_ok=True)
        yield

    @contextlib.contextmanager
    def replacing(self, path: str, tag: str) -> Iterator[IO[bytes]]:
        # Closing an fsspec file publishes it, even after an error and half written.
        temporary = self.join(self.split(path)[0], f".{tag}{os.urandom(8).hex()}.tmp")
        try:
            with self._system.open(temporary, "wb") as file:
                yield file
            self._move(temporary, path)
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(temporary)
            raise

    def _move(self, source: str, target: str) -> None:
        if glob.has_magic(target):
            # fsspec's general mv expands patterns. A system that cannot copy has a mv of its own.
            with contextlib.suppress(NotImplementedError):
                self._system.cp_file(source, target)
                self.remove(source)
                return
        self._system.mv(source, target)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.rm_file(path)


class _RemoteFile(io.RawIOBase):
    """An fsspec file that is open for reading, and whose failures are ours to report."""

    def __init__(self, path: str, file: Any, size: int, check: Callable[[], None]) -> None:
        self._path, self._file, self._size, self._check = path, file, size, check
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self._path)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._position)
        if count <= 0:
            return 0
        try:
            self._file.seek(self._position)
            data = self._file.read(count)
            self._check()
        except BaseException as error:
            # The block cache notes a block before it has come, and would later give zeros for it.
            if isinstance(cache := getattr(self._file, "cache", None), MMapCache):
                cache.blocks.clear()
            if isinstance(error, ValueError) and "range requests" in str(error):
                raise _without_ranges(self._path) from None
            if isinstance(error, Exception):  # Each protocol has errors of its own.
                raise OSError(f"cannot read {self._path!r}: {error!s:.200}") from error
            raise
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._file.close()


def _without_ranges(path: str) -> UnsupportedError:
    return UnsupportedError(
        f"the server of {path!r} does not give parts of it by range requests. Put "
        "`simplecache::` before the URL to download each file whole."
    )


def _on_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))
