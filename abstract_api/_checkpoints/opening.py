"""Finding the files that a path means, and reading their headers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from abstract_api._checkpoints.formats import layout, safetensors_format, sliced
from abstract_api._checkpoints.formats.entries import Contents, Entry
from abstract_api._checkpoints.formats.layout import DEFAULT_NAME, INDEX, SUFFIX
from abstract_api._checkpoints.storage.files import File
from abstract_api._checkpoints.storage.local import Forbidden, Storage
from abstract_api._core.host import HostArray
from abstract_api._support.printable import printable
from abstract_api.errors import FormatError, UnsupportedError

_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_NPY = b"\x93NUMPY"
_PICKLE = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_LFS_POINTER = b"version https://git-lfs"


def open_checkpoint(storage: Storage, path: str, files: contextlib.ExitStack) -> Contents:
    """What is in the checkpoint at `path`. Its files stay open until `files` is closed."""
    previous = None
    while True:
        with contextlib.ExitStack() as attempt:
            found, file = _first_file(storage, path)
            attempt.callback(file.close)
            if not storage.split(found)[1].lower().endswith(".json"):
                contents = _single(file)
            else:
                index = _index(storage, found, file)
                shards, missing = _shards(storage, storage.split(found)[0], index, attempt)
                if missing and index != previous:
                    previous = index  # A save may have replaced it since it was read.
                    continue
                with blaming(file.name):
                    contents = _joined(index, shards, missing)
            files.push(attempt.pop_all())
            return contents


def check_shards(storage: Storage, folder: str, index: layout.Index) -> None:
    """Raise unless the shards in `folder` make a whole checkpoint with this index."""
    with contextlib.ExitStack() as files:
        _joined(index, *_shards(storage, folder, index, files))


def _first_file(storage: Storage, path: str) -> tuple[str, File]:
    """The single file or the index, and its path."""
    refusal = None
    for found in _usual_paths(storage, path):
        try:
            return found, storage.open(found)
        except FileNotFoundError:
            pass
        except Forbidden as error:
            refusal = refusal or error
    if storage.is_folder(path) and not refusal:
        path = storage.join(path, _only_checkpoint(storage, path))
    try:
        return path, storage.open(path)
    except FileNotFoundError as error:
        raise refusal or error from None


def _usual_paths(storage: Storage, path: str) -> list[str]:
    """The files to try first. A single file hides an index, here as in transformers."""
    folder, name = storage.split(path)
    is_folder = storage.is_folder(path)
    if is_folder or (is_folder is None and not name.lower().endswith(layout.FILE_SUFFIXES)):
        return [storage.join(path, DEFAULT_NAME), storage.join(path, DEFAULT_NAME + INDEX)]
    if name.endswith(SUFFIX + INDEX):  # A save to this path writes no index for a single file.
        return [path, storage.join(folder, name.removesuffix(INDEX))]
    return [path, storage.join(folder, name + INDEX)] if name.endswith(SUFFIX) else []


def _only_checkpoint(storage: Storage, folder: str) -> str:
    """The name of the one checkpoint in a folder that has none of the usual name."""
    names = [name for name in storage.names(folder) if not name.startswith(".")]
    shards = [name for name in names if layout.is_shard(name)]
    singles = [name for name in names if name.endswith(SUFFIX) and name not in shards]
    indexes = [n for n in names if n.endswith(SUFFIX + INDEX) and n[: -len(INDEX)] not in singles]
    pickles = [name for name in names if name.endswith(layout.PICKLE_SUFFIXES)]
    found = singles + indexes or [name for name in names if name.endswith(".npz")]
    with blaming(folder):
        if shards and not found:
            raise FormatError(f"it has shards, such as {shards[0]!r}, but no {DEFAULT_NAME}{INDEX}")
        if pickles and not found:
            raise FormatError(f"it has no {SUFFIX} file. As for {pickles[0]!r}, {layout.PICKLE}")
        if not found:
            raise FormatError(f"it has no {SUFFIX} or .npz file")
        if len(found) > 1:
            raise FormatError(f"it has several checkpoints, so give the path of one: {found}")
    return found[0]


def _index(storage: Storage, path: str, file: File) -> layout.Index:
    with blaming(file.name):
        if storage.split(path)[1].removesuffix(INDEX).endswith(layout.PICKLE_SUFFIXES):
            raise FormatError(
                f"it is the index of shards in torch's format. For each, {layout.PICKLE}"
            )
        return layout.read_index(file)


def _shards(
    storage: Storage, folder: str, index: layout.Index, files: contextlib.ExitStack
) -> tuple[dict[str, Contents], list[str]]:
    """The contents of each shard that is there, and the names of the others."""
    shards, missing = {}, []
    for shard in index.shards:
        try:
            file = storage.open(storage.join(folder, shard))
            files.callback(file.close)
            shards[shard] = _single(file)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            missing.append(shard)
    return shards, missing


def _joined(index: layout.Index, shards: dict[str, Contents], missing: list[str]) -> Contents:
    if missing:
        raise FormatError(f"these shards are missing: {', '.join(map(repr, missing))}")
    if index.sliced:
        for shard, checksum in index.sliced.files.items():
            if shards[shard].checksum != checksum:
                raise FormatError(f"{shard!r} is from another save, or was changed. Restore it.")
        return sliced.joined(index.sliced.shapes, list(shards.values()))
    homes = {name: shards[shard] for name, shard in index.homes.items()}
    absent = [
        f"{name!r} in {index.homes[name]!r}"
        for name, shard in homes.items()
        if name not in shard.entries and name not in shard.unreadable
    ]
    if absent:
        raise FormatError(f"these tensors are not where the index says: {', '.join(absent)}")
    layout.check_index(index, {k: shard.checksum for k, shard in shards.items() if shard.checksum})
    return Contents(
        {name: shard.entries[name] for name, shard in homes.items() if name in shard.entries},
        {key: value for shard in shards.values() for key, value in shard.metadata.items()},
        {name: shard.unreadable[name] for name, shard in homes.items() if name in shard.unreadable},
        {name: shard.widened[name] for name, shard in homes.items() if name in shard.widened},
    )


def _single(file: File) -> Contents:
    with blaming(file.name):
        found = _by_format(file)
    for entries in (found.entries, found.widened):
        for name, entry in entries.items():
            entries[name] = Entry(entry.spec, functools.partial(_read, file.name, entry))
    return found


def _by_format(file: File) -> Contents:
    start = file.read(0, min(len(_LFS_POINTER), file.size)).tobytes()
    # This comes first because the length of a header can look like the start of a pickle.
    if safetensors_format.starts_a_file(start) or len(start) < 8:
        return safetensors_format.contents(file, start[:8])
    if start.startswith((*_ZIP, _NPY)):
        from abstract_api._checkpoints.formats import numpy_formats  # zipfile is slow to import.

        return (numpy_formats.of_npy if start.startswith(_NPY) else numpy_formats.of_npz)(file)
    if start == _LFS_POINTER:
        raise FormatError("it is a Git LFS pointer, without the data: run `git lfs pull`")
    if start.startswith(_PICKLE) or file.name.endswith((".pickle", ".pkl")):
        raise FormatError(layout.PICKLE)
    return safetensors_format.contents(file, start[:8])


def _read(path: str, entry: Entry) -> HostArray:
    with blaming(path):
        return entry.read()


@contextlib.contextmanager
def blaming(path: str) -> Iterator[None]:
    """Put the name of a file in what is said about it."""
    try:
        yield
    except (FormatError, UnsupportedError) as error:
        raise type(error)(printable(f"cannot load {path!r}: {error}")) from None
