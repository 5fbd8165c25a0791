"""Putting a new checkpoint in the place of the old, so that one of them is whole at all times.

Shards get names that no earlier save has used, and count only once an index lists them. A single
file hides an index. So one step makes the change: a rename, or the removal of the single file.
"""

from __future__ import annotations

import contextlib
import re
import zlib
from collections.abc import Mapping

from abstract_api._checkpoints import layout, safetensors_format
from abstract_api._checkpoints.entries import byte_count
from abstract_api._checkpoints.layout import DEFAULT_NAME, INDEX, SUFFIX
from abstract_api._checkpoints.storage import Storage
from abstract_api._transforms.leaves import Array, spec_of_array
from abstract_api.errors import ArgumentError, FormatError


def commit(
    storage: Storage,
    path: str,
    arrays: Mapping[str, Array],
    metadata: Mapping[str, str],
    max_shard_bytes: int | None,
) -> None:
    """Make `arrays` the checkpoint at `path`."""
    folder, name = _destination(storage, path)
    single, index = storage.join(folder, name), storage.join(folder, name + INDEX)
    sizes = {key: byte_count(spec_of_array(array)) for key, array in arrays.items()}
    groups = _groups(sizes, max_shard_bytes)
    with storage.writing(folder):
        _sweep(storage, folder, name)  # What a killed save left may be what fills the disk.
        try:
            if len(groups) == 1:
                with storage.replacing(single, _tag(name)) as file:
                    safetensors_format.write(file, arrays, metadata)
                storage.remove(index)
                return
            homes = {}
            for shard, keys in zip(layout.shard_names(name, len(groups)), groups, strict=True):
                with storage.replacing(storage.join(folder, shard), _tag(name)) as file:
                    safetensors_format.write(file, {key: arrays[key] for key in keys}, metadata)
                homes.update(dict.fromkeys(keys, shard))
            with storage.replacing(index, _tag(name)) as file:
                layout.write_index(file, homes, sum(sizes.values()))
            storage.remove(single)
        finally:
            _sweep(storage, folder, name)


def _destination(storage: Storage, path: str) -> tuple[str, str]:
    """The folder, and the name that the checkpoint has as a single file."""
    folder, name = storage.split(path)
    if not storage.is_folder(path):
        if name.endswith((SUFFIX, SUFFIX + INDEX)):
            return folder, name.removesuffix(INDEX)
        if name.lower().endswith(layout.FILE_SUFFIXES) or name in storage.names(folder):
            raise ArgumentError(
                f"cannot save to {path!r}: checkpoints are written as safetensors, so give a "
                f"path that ends in {SUFFIX}, or a folder"
            )
    return path, DEFAULT_NAME


def _groups(sizes: Mapping[str, int], limit: int | None) -> list[list[str]]:
    """The names in each shard. A tensor is never split, even if it is over the limit."""
    groups: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if limit is not None and filled and size and filled + size > limit:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += size
    return groups


def _tag(name: str) -> str:
    """What marks the temporary files of one checkpoint. Its name itself may be too long."""
    return f"{zlib.crc32(name.encode(errors='surrogatepass')):08x}-"


def _sweep(storage: Storage, folder: str, name: str) -> None:
    """Remove the files that saves of this checkpoint wrote and that are no longer part of it."""
    # The index on disk decides, because an interrupt can come just after it was replaced. If it
    # cannot be read, any shard may be in use.
    with contextlib.suppress(OSError, FormatError):
        try:
            with storage.open(storage.join(folder, name + INDEX)) as file:
                in_use = set(layout.read_index(file).values())
        except FileNotFoundError:
            in_use = set()
        temporary = re.compile(rf"\.{_tag(name)}[0-9a-f]{{16}}\.tmp")
        for found in storage.names(folder):
            if found not in in_use and (
                layout.is_our_shard(found, name) or temporary.fullmatch(found)
            ):
                storage.remove(storage.join(folder, found))
