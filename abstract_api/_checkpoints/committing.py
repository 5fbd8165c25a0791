"""Putting a new checkpoint in the place of the old, so that one of them is whole at all times.

Shards get names that no earlier save has used, and count only once an index lists them. A single
file hides an index. So one step makes the change: a rename, or the removal of the single file.
"""

from __future__ import annotations

import contextlib
import os
import re
import threading
import zlib
from collections.abc import Iterator, Mapping
from weakref import WeakValueDictionary

from abstract_api._checkpoints.formats import extras, layout, safetensors_format
from abstract_api._checkpoints.formats.layout import DEFAULT_NAME, INDEX, SUFFIX
from abstract_api._checkpoints.opening import check_shards, open_checkpoint
from abstract_api._checkpoints.storage.local import Storage
from abstract_api._core.specs import byte_count
from abstract_api._support.printable import without_secrets
from abstract_api._transforms.base.leaves import Array, spec_of_array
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
    key = threading.get_ident(), os.path.realpath(folder), name
    earlier = _saves.get(key)
    interrupted = earlier if earlier and earlier.under_way else None
    save = _Save(storage, folder, name)
    with storage.writing(folder):
        if interrupted:
            # A signal handler has interrupted another save, whose files must not be deleted.
            save.write(arrays, metadata, max_shard_bytes, interrupted.switching_to_shards)
            return
        try:
            _saves[key] = save
            _sweep(storage, folder, name)  # What a killed save left may be what fills the disk.
            save.write(arrays, metadata, max_shard_bytes, None)
        finally:
            save.under_way = False
            _sweep(storage, folder, name)


class _Save:
    """One save of the checkpoint that has `name` as a single file."""

    def __init__(self, storage: Storage, folder: str, name: str) -> None:
        self._storage, self._folder, self._name = storage, folder, name
        self.under_way = True
        self.switching_to_shards: bool | None = None
        """The form that it is putting in place, once it is about to remove the other form."""

    def write(
        self,
        arrays: Mapping[str, Array],
        metadata: Mapping[str, str],
        max_shard_bytes: int | None,
        sharded: bool | None,
    ) -> None:
        """Write the checkpoint as shards or as one file. If `sharded` is None, its size decides."""
        storage, name, tag = self._storage, self._name, _tag(self._name)
        single, index = (storage.join(self._folder, x) for x in (name, name + INDEX))
        sizes = {key: byte_count(spec_of_array(array)) for key, array in arrays.items()}
        groups = _groups(sizes, max_shard_bytes)
        if not (len(groups) > 1 if sharded is None else sharded):
            with storage.replacing(single, tag) as file:
                safetensors_format.write(file, arrays, metadata)
                self.switching_to_shards = False
            storage.remove(index)
            return
        homes, headers = {}, {}
        for shard, keys in zip(layout.shard_names(name, len(groups)), groups, strict=True):
            with storage.replacing(storage.join(self._folder, shard), tag) as file:
                headers[shard] = safetensors_format.write(
                    file, {k: arrays[k] for k in keys}, metadata
                )
            homes.update(dict.fromkeys(keys, shard))
        if (present := storage.names(self._folder)) and not headers.keys() <= set(present):
            raise OSError(
                f"save: another writer removed the new shards of {without_secrets(single)!r}. "
                "Keep to one writer for each checkpoint where files cannot be locked."
            )
        with storage.replacing(index, tag) as file:
            layout.write_index(file, homes, sum(sizes.values()), headers)
            self.switching_to_shards = True
        storage.remove(single)


# By thread, folder and name. The values are weak because Ctrl-C can skip any `finally`.
_saves: WeakValueDictionary[tuple[int, str, str], _Save] = WeakValueDictionary()


class JointSave:
    """A save by several processes. One opens it, each writes its files, and that one commits."""

    def __init__(self, storage: Storage, path: str) -> None:
        self._storage = storage
        self._folder, self._name = _destination(storage, path)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Keep other saves out of the folder, and clear it of files that are in no checkpoint."""
        with self._storage.writing(self._folder):
            try:
                _sweep(self._storage, self._folder, self._name)
                yield
            finally:
                _sweep(self._storage, self._folder, self._name)

    def write(
        self,
        arrays: Mapping[str, Array],
        metadata: Mapping[str, str],
        max_shard_bytes: int | None,
        rank: int,
        size: int,
    ) -> dict[str, str]:
        """Write one process's files. Gives the checksum of each, by name."""
        storage, files = self._storage, {}
        sizes = {key: byte_count(spec_of_array(array)) for key, array in arrays.items()}
        for keys in _groups(sizes, max_shard_bytes) if arrays else []:
            shard = layout.shard_names(self._name, size)[rank]
            with storage.replacing(storage.join(self._folder, shard), _tag(self._name)) as file:
                files[shard] = safetensors_format.write(
                    file, {k: arrays[k] for k in keys}, metadata
                )
        return files

    def commit(self, sliced: layout.Sliced) -> None:
        """Make these files the checkpoint, once they are seen to be a whole one."""
        storage, single = self._storage, self._storage.join(self._folder, self._name)
        try:
            check_shards(storage, self._folder, layout.Index({}, {}, sliced))
        except FormatError as error:
            raise FormatError(
                f"save: the ranks' files do not make a whole checkpoint: {error}. All ranks of the "
                "model must take part, and see the same folder."
            ) from None
        with storage.replacing(single + INDEX, _tag(self._name)) as file:
            layout.write_sliced_index(file, sliced)
        storage.remove(single)


def holds_anything(storage: Storage, path: str) -> bool:
    """Whether a save to `path` would replace a checkpoint that is not empty."""
    with contextlib.ExitStack() as files:
        try:
            found = open_checkpoint(storage, storage.join(*_destination(storage, path)), files)
        except FileNotFoundError:
            return False
        except FormatError:
            return True  # A damaged checkpoint may still be partly recoverable.
    return bool(found.entries or found.unreadable or extras.KEY in found.metadata)


def _destination(storage: Storage, path: str) -> tuple[str, str]:
    """The folder, and the name that the checkpoint has as a single file."""
    folder, name = storage.split(path)
    if not storage.is_folder(path):
        if name.endswith((SUFFIX, SUFFIX + INDEX)):
            return folder, name.removesuffix(INDEX)
        if name.lower().endswith(layout.NO_FOLDER_SUFFIXES) or name in storage.names(folder):
            raise ArgumentError(
                f"cannot save to {without_secrets(path)!r}: checkpoints are written as "
                f"safetensors, so give a path that ends in {SUFFIX}, or a folder"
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
    # cannot be read, any shard may be in use. It is read after the listing, so that a signal
    # handler's save, which may come at any time, is either not listed or known to be in use.
    names = storage.names(folder)
    with contextlib.suppress(OSError, FormatError):
        try:
            with contextlib.closing(storage.open(storage.join(folder, name + INDEX))) as file:
                in_use = set(layout.read_index(file).shards)
        except FileNotFoundError:
            in_use = set()
        temporary = re.compile(rf"\.{_tag(name)}[0-9a-f]{{16}}\.tmp")
        for found in names:
            if found not in in_use and (
                layout.is_our_shard(found, name) or temporary.fullmatch(found)
            ):
                storage.remove(storage.join(folder, found))
