"""Telling a local path from a URL."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from abstract_api._checkpoints.storage.local import Disk, Storage
from abstract_api._support.printable import without_secrets
from abstract_api.errors import ArgumentError

Path = str | os.PathLike[str]
Options = Mapping[str, Any] | None


def path_text(path: Path) -> str:
    """`path`, which is checked to be one, as a string."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        given = without_secrets(repr(path))
        raise ArgumentError(f"a checkpoint's path is a str or an os.PathLike, not {given:.80}")
    return os.fsdecode(path)


def storage_of(path: str, options: Options) -> tuple[Storage, str]:
    """The storage that a path or a URL is in, and its path there."""
    if "://" not in path:
        if options:
            raise ArgumentError(f"storage_options are for a URL, and {path!r} is a local path")
        return Disk(), os.path.expanduser(path)
    if path.startswith(("file://", "local://")):
        from fsspec.core import strip_protocol

        return Disk(), strip_protocol(path)
    from abstract_api._checkpoints.storage.remote import Remote

    storage = Remote(path, _with_home(options or {}))
    return storage, storage.path


def _with_home(options: Any, key: object = None) -> Any:
    """`options`, in which the folder of a cache may start with `~`. fsspec would make a `./~`."""
    if isinstance(options, Mapping) and (key is None or str(key).endswith("cache")):
        return {key: _with_home(value, key) for key, value in options.items()}
    is_folder = key == "cache_storage" and isinstance(options, str | os.PathLike)
    return os.path.expanduser(options) if is_folder else options
