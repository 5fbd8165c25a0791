"""Telling a local path from a URL."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from abstract_api._checkpoints.storage import Disk, Storage
from abstract_api.errors import ArgumentError, UnsupportedError

Path = str | os.PathLike[str]
Options = Mapping[str, Any] | None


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
        return Disk(), os.path.expanduser(path)
    from fsspec.core import url_to_fs
    from fsspec.implementations.local import LocalFileSystem

    from abstract_api._checkpoints.remote import Remote

    try:
        system, inner = url_to_fs(path, **(options or {}))
    except (ImportError, ValueError) as error:
        raise UnsupportedError(f"fsspec cannot open {path!r}: {error}") from error
    return Disk() if isinstance(system, LocalFileSystem) else Remote(system), inner
