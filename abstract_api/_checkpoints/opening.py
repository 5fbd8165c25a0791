"""Finding the files that a path means, and reading their headers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import IO

from abstract_api._checkpoints import layout, safetensors_format
from abstract_api._checkpoints.entries import Contents, Entry
from abstract_api._checkpoints.layout import DEFAULT_NAME, INDEX, SUFFIX
from abstract_api._checkpoints.storage import Storage
from abstract_api._core.host import HostArray
from abstract_api._core.printable import printable
from abstract_api.errors import FormatError, UnsupportedError

_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_PICKLE = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_LFS_POINTER = b"version https://git-lfs"


def open_checkpoint(storage: Storage, path: str, files: contextlib.ExitStack) -> Contents:
    """What is in the checkpoint at `path`. Its files stay open until `files` is closed."""
    for found in _usual_paths(storage, path):
        with contextlib.suppress(FileNotFoundError):
            file = files.enter_context(storage.open(found))
            break
    else:
        found = path
        if storage.is_folder(path):
            found = storage.join(path, _only_checkpoint(storage, path))
        file = files.enter_context(storage.open(found))
    if storage.split(found)[1].lower().endswith(".json"):
        return _sharded(storage, found, file, files)
    return _single(found, file)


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


def _sharded(
    storage: Storage, path: str, index: IO[bytes], files: contextlib.ExitStack
) -> Contents:
    folder, name = storage.split(path)
    with blaming(path):
        if name.removesuffix(INDEX).endswith(layout.PICKLE_SUFFIXES):
            raise FormatError(
                f"it is the index of shards in torch's format. For each, {layout.PICKLE}"
            )
        homes = layout.read_index(index)
    shards, missing = {}, []
    for shard in dict.fromkeys(homes.values()):
        shard_path = storage.join(folder, shard)
        try:
            shards[shard] = _single(shard_path, files.enter_context(storage.open(shard_path)))
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            missing.append(shard)
    with blaming(path):
        if missing:
            raise FormatError(f"these shards are missing: {', '.join(map(repr, missing))}")
        unreadable = {
            k: shards[v].unreadable[k] for k, v in homes.items() if k in shards[v].unreadable
        }
        homes = {k: v for k, v in homes.items() if k not in unreadable}
        absent = [f"{k!r} in {v!r}" for k, v in homes.items() if k not in shards[v].entries]
        if absent:
            raise FormatError(f"these tensors are not where the index says: {', '.join(absent)}")
    return Contents(
        {name: shards[shard].entries[name] for name, shard in homes.items()},
        {key: value for shard in shards.values() for key, value in shard.metadata.items()},
        unreadable,
    )


def _single(path: str, file: IO[bytes]) -> Contents:
    with blaming(path):
        entries, metadata, unreadable = _by_format(path, file)
    return Contents(
        {name: Entry(e.spec, functools.partial(_read, path, e)) for name, e in entries.items()},
        metadata,
        unreadable,
    )


def _by_format(path: str, file: IO[bytes]) -> Contents:
    start = file.read(len(_LFS_POINTER))
    # This comes first because the length of a header can look like the start of a pickle.
    if safetensors_format.starts_a_file(start) or len(start) < 8:
        return safetensors_format.contents(file)
    if start.startswith(_ZIP):
        from abstract_api._checkpoints import npz_format  # zipfile is slow to import.

        return npz_format.contents(file)
    if start == _LFS_POINTER:
        raise FormatError("it is a Git LFS pointer, without the data: run `git lfs pull`")
    if start.startswith(_PICKLE) or path.endswith((".pickle", ".pkl")):
        raise FormatError(layout.PICKLE)
    return safetensors_format.contents(file)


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
