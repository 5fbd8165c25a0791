"""The file systems that fsspec reaches."""

from __future__ import annotations

import contextlib
import errno
import functools
import glob
import hashlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any
from urllib.parse import quote, unquote

import fsspec

from abstract_api._checkpoints.storage.files import File
from abstract_api._checkpoints.storage.local import Forbidden, Storage
from abstract_api._support.printable import without_secrets
from abstract_api.errors import UnsupportedError

_PAUSES = (0.1, 0.3, 1, 3)  # The seconds before each further try of a request.
_VALIDATORS = ("ETag", "etag", "Last-Modified", "mtime", "modify", "blob_id", "created")
_KINDS: dict[object, type[OSError]] = {403: Forbidden, 404: FileNotFoundError}
_KINDS |= {PermissionError: Forbidden, FileNotFoundError: FileNotFoundError}
_NO_RANGES = "its server has no range requests: put `simplecache::` before the URL to fetch it all"


class Remote(Storage):
    """The file system of a URL, behind its cache if it has one. The URL is `path` there."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        outer, _, inner = url.partition("::")
        self.cache: dict[str, Any] = {}
        if outer in ("blockcache", "cached", "filecache", "simplecache"):
            self.cache = {"protocol": outer, **options.get(outer, {}), **options}
            url, options = inner, {k: v for k, v in options.items() if f"{k}:" in inner}
        # A forked child needs connections of its own.
        self._connect = functools.cache(lambda pid: fsspec.url_to_fs(url, **options))
        try:
            self.path: str = self._connect(os.getpid())[1]
            self.system.invalidate_cache()  # fsspec keeps listings, which may have gone stale.
            self.on_web = self.path.startswith(("http://", "https://"))
            self.roots = self.cache and fsspec.filesystem(**self.cache, fs=self.system).storage
            return
        except (ImportError, ValueError) as error:
            cause = without_secrets(str(error))
        raise UnsupportedError(f"fsspec cannot open {without_secrets(url)!r}: {cause}")

    @property
    def system(self) -> Any:
        return self._connect(os.getpid())[0]

    def split(self, path: str) -> tuple[str, str]:
        base, *query = path.partition("?") if self.on_web else [path]
        folder, _, name = base.rpartition("/")
        return "".join([folder, *query]), unquote(name.partition("#")[0]) if self.on_web else name

    def join(self, folder: str, name: str) -> str:
        base, *query = folder.partition("?") if self.on_web else [folder]
        return "".join([base.rstrip("/"), "/", quote(name) if self.on_web else name, *query])

    def is_folder(self, path: str) -> bool | None:
        return None if self.on_web else bool(self.system.isdir(path))

    def names(self, folder: str) -> list[str]:
        with contextlib.suppress(OSError):
            paths = [] if self.on_web else self.system.ls(folder, detail=False)
            return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)
        return []

    def open(self, path: str) -> File:
        return _RemoteFile(self, path)

    def writing(self, folder: str) -> contextlib.AbstractContextManager[None]:
        if self.on_web or self.cache:
            why = " through a cache: leave it out" if self.cache else ": HTTP is for reading only"
            raise UnsupportedError(f"cannot save in {without_secrets(folder)!r}{why}")
        self.system.makedirs(folder, exist_ok=True)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def replacing(self, path: str, tag: str) -> Iterator[IO[bytes]]:
        # Closing an fsspec file publishes it, even half written, so write under a temporary name.
        temporary = self.join(self.split(path)[0], f".{tag}{os.urandom(8).hex()}.tmp")
        with self.system.open(temporary, "wb") as file:
            yield file
        if glob.has_magic(path):
            # fsspec's general mv expands patterns. A system that cannot copy has a mv of its own.
            with contextlib.suppress(NotImplementedError):
                self.system.cp_file(temporary, path)
                return
        self.system.mv(temporary, path)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.system.rm_file(path)


class _RemoteFile(File):
    """One version of a file, which is known by its size and validator. It holds nothing open."""

    def __init__(self, remote: Remote, path: str) -> None:
        self._remote, self._path, self.name = remote, path, without_secrets(path)
        self._version: dict[str, Any] = {}
        if remote.cache.get("check_files", True):
            self._version = self._request(self._current_version)
        self.size = self._version.get("size", 0)
        if remote.cache and not self.size:
            self._request(self._cached)
        elif self.size is None:
            raise self._error(UnsupportedError, _NO_RANGES)

    def read_into(self, buffer: memoryview, offset: int) -> int:
        fetch = self._cached if self._remote.cache else self._remote.system.cat_file
        data = self._request(fetch, start=offset, end=offset + len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def check_unchanged(self) -> None:
        asks = self._version and not self._remote.on_web  # Each HTTP answer was checked as it came.
        if asks and self._request(self._current_version) != self._version:
            raise self.replaced()

    def _current_version(self, path: str, **options: Any) -> dict[str, Any]:
        self._remote.system.invalidate_cache(path)
        info = self._remote.system.info(path, **options)
        return {key: info[key] for key in ["size", *filter(info.get, _VALIDATORS)][:2]}

    def _cached(self, path: str, start: int = 0, end: int = 0, **options: Any) -> Any:
        """Some bytes, through a cache that holds this version alone. It also learns the size."""
        key = hashlib.sha256(repr((path, self._version)).encode()).hexdigest()[:32]
        folders = [os.path.join(root, key) for root in self._remote.roots]
        own = {**self._remote.cache, "cache_storage": folders, "check_files": False}
        cache = fsspec.filesystem(**own, fs=self._remote.system, skip_instance_cache=True)
        with cache.open(path, **options) as file:
            self.size = file.seek(0, os.SEEK_END)
            if self._version.get("size") not in (None, self.size):
                cache.clear_cache()
                raise EOFError("its download was cut short")
            try:
                file.seek(start)
                return file.read(end - start)
            except BaseException:
                with contextlib.suppress(AttributeError):
                    file.closed = True  # Or the block cache would record blocks it never got.
                raise

    def _request(self, send: Callable[..., Any], **options: Any) -> Any:
        """Call `send` until it succeeds, or fails in a way that would last."""
        faults: list[Exception] = []

        async def vet(answer: Any) -> None:  # fsspec would hide the status and drop the headers.
            if answer.method == "GET" and (fault := self._fault(answer)):
                faults.append(fault)
                answer.close()
                raise fault

        options |= {"raise_for_status": vet} if self._remote.on_web else {}
        pauses = list(_PAUSES)
        while True:
            try:
                return send(self._path, **options)
            except Exception as error:  # Never chained: it may show a URL's secrets.
                # fsspec also says "not found" when it cannot connect, or cannot fill a cache.
                passing = self._remote.on_web and (error.__cause__ or self._version)
                kind = ConnectionError if passing else _KINDS.get(type(error), OSError)
                fault = faults.pop() if faults else self._error(kind, error.__cause__ or error)
            if not pauses or not isinstance(fault, ConnectionError):
                raise fault
            time.sleep(pauses.pop(0))

    def _fault(self, answer: Any) -> Exception | None:
        status, size = answer.status, self._version.get("size")
        if status >= 400 and status != 416:  # 416 means that the file has shrunk.
            kind = ConnectionError if status in (408, 429) or status >= 500 else OSError
            return self._error(_KINDS.get(status, kind), f"{status} {answer.reason}")
        # Compression alters the ETag.
        found = {} if "Content-Encoding" in answer.headers else answer.headers
        changed = any(found.get(key, value) != value for key, value in self._version.items())
        if size and (changed or not found.get("Content-Range", "/*").endswith(("*", f"/{size}"))):
            return self.replaced()
        asked = answer.request_info.headers.get("Range")
        ignored = size and status == 200 and asked not in (None, f"bytes=0-{size - 1}")
        return self._error(UnsupportedError, _NO_RANGES) if ignored else None

    def _error(self, kind: type[Exception], cause: object) -> Exception:
        if kind is FileNotFoundError:
            return kind(errno.ENOENT, os.strerror(errno.ENOENT), self.name)
        return kind(f"cannot read {self.name!r}: {without_secrets(str(cause)) or 'no answer':.200}")
