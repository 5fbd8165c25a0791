"""Object code on disk, by a hash of all that went into it.

It is code that will run, so a folder or a file that anyone else could have written is ignored. So
is any damage or failure: the caller then compiles.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
from pathlib import Path

from abstract_api.backend import cache_folder

_MOST_BYTES = 1 << 28
_SUFFIX = ".object"


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _folder() -> Path | None:
    folder = cache_folder("native")
    return folder if folder and _is_private(folder.stat()) else None


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        if folder := _folder():
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(folder / (key + _SUFFIX), flags), "rb") as file:
                status = os.fstat(file.fileno())
                if not (_is_private(status) and stat.S_ISREG(status.st_mode)):
                    return None
                seal, code = file.read(32), file.read(min(status.st_size, _MOST_BYTES))
                with contextlib.suppress(OSError):
                    os.utime(file.fileno())
            return code if seal == _seal(key, code) else None
    return None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        if folder := _folder():
            path = folder / (key + _SUFFIX)
            scratch = path.with_suffix(f".{os.urandom(8).hex()}")
            with open(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(_seal(key, code) + code)
            scratch.replace(path)
            if key.startswith("0") or len(code) > _MOST_BYTES >> 8:  # Listing the folder is slow.
                _evict(folder)


def _evict(folder: Path) -> None:
    """Delete the files that were used longest ago, down to the bound."""
    files = [(entry.stat(), entry.path) for entry in os.scandir(folder) if entry.is_file()]
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        total += status.st_size
        if total > _MOST_BYTES and len(Path(path).stem) == 64:
            os.unlink(path)
