"""A stored file that is open for reading, anywhere."""

from __future__ import annotations

import errno
import io
import os
import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from abstract_api._core.host import HostArray
from abstract_api.errors import FormatError

CHUNK = 2**23
"""The most bytes to move in one call. A remote file holds a copy of them."""


class File(ABC):
    """Each read says where it starts, so threads and forked processes share no offset or lock."""

    name: str
    """What messages call it."""
    size: int

    @abstractmethod
    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill `buffer`, or the start of it, and give the count. No further byte is fetched."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raise `replaced()` if what was read may be from another version than was opened."""

    def close(self) -> None:  # noqa: B027
        """Release what it holds, if anything."""

    def read(self, offset: int, count: int) -> HostArray:
        """Exactly these bytes, in a fresh array that is aligned for any dtype."""
        raw = np.empty(count, np.uint8)
        done = 0
        while done < count:
            moved = self.read_into(raw[done : done + CHUNK].data, offset + done)
            if not moved:
                raise FormatError(f"it is cut short: it ends before byte {offset + count:,}")
            done += moved
        return raw

    def replaced(self) -> OSError:
        """The error for a file that is no longer the one that was opened."""
        return OSError(
            errno.ESTALE,
            f"cannot read {self.name!r}: it was replaced after it was opened. Open it again.",
        )


class DiskFile(File):
    """A local file. While it holds its descriptor, it outlives a rename over it, or its removal."""

    def __init__(self, path: str) -> None:
        self.name, self._path = path, os.path.realpath(path)
        self._file = io.FileIO(path)
        self._identity = _identity(os.fstat(self._file.fileno()))
        self.size = self._identity[0]
        # A descriptor gets the lowest free number, so this leaves half of them to the program.
        # Windows cannot read at an offset, nor replace a file that is open.
        self._held = sys.platform != "win32" and self._file.fileno() < os.sysconf("SC_OPEN_MAX") / 2
        if not self._held:
            self._file.close()

    def read_into(self, buffer: memoryview, offset: int) -> int:
        if self._held:
            return os.preadv(self._file.fileno(), [buffer], offset)
        with self._opened_again() as file:
            file.seek(offset)
            return file.readinto(buffer)

    def check_unchanged(self) -> None:
        if not self._held:
            self._opened_again().close()
        elif _identity(os.fstat(self._file.fileno())) != self._identity:
            raise self.replaced()  # It was overwritten in place, as by `cp` or `np.save`.

    def close(self) -> None:
        self._file.close()

    def _opened_again(self) -> io.FileIO:
        try:
            file = io.FileIO(self._path)
        except FileNotFoundError:
            raise self.replaced() from None
        if _identity(os.fstat(file.fileno())) != self._identity:
            file.close()
            raise self.replaced()
        return file


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_ino, status.st_mtime_ns


class Cursor(io.RawIOBase):
    """A file with an offset of its own, for the libraries that want one."""

    def __init__(self, file: File) -> None:
        self._file, self._offset = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        offset += (0, self._offset, self._file.size)[whence]
        if offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self._file.name)
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._file.size - self._offset))
        buffer[:count] = self._file.read(self._offset, count).data
        self._offset += count
        return count
