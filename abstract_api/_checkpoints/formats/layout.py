"""How a checkpoint's files are named and indexed, which is how Hugging Face does it."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath
from typing import IO, Any, NamedTuple

from abstract_api._checkpoints.formats import checksums
from abstract_api._checkpoints.formats.safetensors_format import MAX_HEADER_BYTES, json_object
from abstract_api._checkpoints.storage.files import File
from abstract_api.errors import FormatError

SUFFIX = ".safetensors"
INDEX = ".index.json"
"""What the index of a sharded checkpoint adds to the name that a single file would have."""
DEFAULT_NAME = f"model{SUFFIX}"
PICKLE_SUFFIXES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth")
_OTHER_FORMATS = (".gguf", ".h5", ".hdf5", ".joblib", ".keras", ".msgpack", ".onnx", ".tar", ".zip")
FILE_SUFFIXES = (SUFFIX, ".json", ".npy", ".npz", *PICKLE_SUFFIXES)
"""The names that a load takes for a file's, where it cannot ask."""
NO_FOLDER_SUFFIXES = (*FILE_SUFFIXES, *_OTHER_FORMATS, ".safetensor")
"""The names for which a save makes no folder."""
_SLICED, _SLICED_VERSION = "abstract_api.sliced", 1
_CHECKSUMS = re.compile(r"[0-9a-f]{8}( [0-9a-f]{8})+")
PICKLE = (
    "it is a pickle, as torch.save writes, and loading one can run any code. Convert it once: "
    "ab.save('model.safetensors', torch.load(path, map_location='cpu', weights_only=True))"
)


def shard_names(single: str, count: int) -> list[str]:
    """Names for the shards that stand for the file `single`, which no earlier save has used."""
    stem = f"{single.removesuffix(SUFFIX)}-{os.urandom(8).hex()}"
    return [f"{stem}-{number:05}-of-{count:05}{SUFFIX}" for number in range(1, count + 1)]


def is_our_shard(name: str, single: str) -> bool:
    """Whether `shard_names` gave this name for `single`."""
    stem = re.escape(single.removesuffix(SUFFIX))
    return bool(re.fullmatch(rf"{stem}-[0-9a-f]{{16}}-\d{{5,}}-of-\d{{5,}}\{SUFFIX}", name))


def is_shard(name: str) -> bool:
    """Whether a file is named as a part of a checkpoint, by anyone."""
    return bool(re.search(rf"-\d+-of-\d+\{SUFFIX}$", name))


class Sliced(NamedTuple):
    """The index of a checkpoint that has tensors in pieces."""

    files: Mapping[str, str]
    """The checksum of each file's header."""
    shapes: Mapping[str, Sequence[int]]
    """The shape of each tensor that is in pieces."""


class Index(NamedTuple):
    """What an index says."""

    homes: dict[str, str]
    """The shard of each tensor, as a path within the index's folder."""
    notes: dict[str, Any]
    """The rest of the JSON object."""
    sliced: Sliced | None = None
    """What it has in place of `homes`, if the ranks of a sharded model wrote the checkpoint."""

    @property
    def shards(self) -> list[str]:
        """The files that it lists."""
        return list(self.sliced.files if self.sliced else dict.fromkeys(self.homes.values()))


def write_sliced_index(file: IO[bytes], sliced: Sliced) -> None:
    """Write an index with no "weight_map", so that what knows nothing of pieces refuses it."""
    body = {"version": _SLICED_VERSION, **sliced._asdict()}
    file.write(json.dumps({_SLICED: body, checksums.KEY: _digest(body)}).encode() + b"\n")


def _digest(body: object) -> str:
    return checksums.of([json.dumps(body, sort_keys=True).encode()])


def _sliced_from(notes: dict[str, Any]) -> Sliced:
    match body := notes[_SLICED]:
        case {"version": version} if version != _SLICED_VERSION:
            raise FormatError(f"it is of version {version!r:.20}: a later release may read it")
        case {"version": _, "files": dict(files), "shapes": dict(shapes)} if all(
            isinstance(shape, list) and all(type(n) is int and n >= 0 for n in shape)
            for shape in shapes.values()
        ):
            pass
        case _:
            raise FormatError(
                f"{_SLICED!r} needs a version, files and shapes, but is {body!r:.200}"
            )
    for shard in files:
        _check_shard_name("a rank's file", shard)
    if notes.get(checksums.KEY) != _digest(body):
        raise FormatError("the index does not match its checksum. Restore it from a copy.")
    return Sliced(files, shapes)


def write_index(
    file: IO[bytes], homes: Mapping[str, str], total_bytes: int, headers: Mapping[str, str]
) -> None:
    """Write an index that gives each tensor's shard. `headers` has each shard's checksum."""
    listed = " ".join(_listings(homes, total_bytes, headers).values())
    index = {"metadata": {"total_size": total_bytes}, "weight_map": homes, checksums.KEY: listed}
    file.write(json.dumps(index, indent=2).encode() + b"\n")


def check_index(index: Index, headers: Mapping[str, str]) -> None:
    """Compare an index with the shards that have checksums, which are in `headers`."""
    metadata = index.notes.get("metadata")
    total = metadata.get("total_size") if isinstance(metadata, dict) else None
    if isinstance(total, float) and total.is_integer():  # JSON has one kind of number.
        total = int(total)
    found = _listings(index.homes, total, headers)
    listed = str(index.notes.get(checksums.KEY, "")).split()
    # Checksums under another key mean that the key itself was damaged.
    if not found or not (listed or any(_CHECKSUMS.fullmatch(str(x)) for x in index.notes.values())):
        return  # Another program wrote all the shards, or the index.
    strangers = [shard for shard, checksum in found.items() if checksum not in listed]
    if strangers or len(listed) != len(set(index.homes.values())):
        raise FormatError(
            f"it does not match {repr(strangers[0]) if strangers else 'its shards'}: the index is "
            "damaged, or a shard is from another save. Restore them from a copy. If you changed "
            f"them on purpose, remove {checksums.KEY!r} from the index."
        )


def _listings(
    homes: Mapping[str, str], total: object, headers: Mapping[str, str]
) -> dict[str, str]:
    """For each shard, a checksum of its contents and of what the index says about it.

    It leaves out the index's spelling and the shards' names, which editors and people change.
    """
    names = defaultdict(list)
    for name, shard in sorted(homes.items()):
        names[shard].append(name)
    return {
        shard: checksums.of([json.dumps([header, total, names[shard]]).encode()])
        for shard, header in headers.items()
    }


def read_index(file: File) -> Index:
    """Read an index, and check its form."""
    if file.size > MAX_HEADER_BYTES:
        raise FormatError(f"it has {file.size:,} bytes, which is too many for an index")
    notes = json_object(file.read(0, file.size).tobytes(), "the index")
    if _SLICED in notes:
        return Index({}, notes, _sliced_from(notes))
    shards = notes.pop("weight_map", None)
    if not isinstance(shards, dict):
        raise FormatError(
            'it is not a checkpoint\'s index: it has no "weight_map" object. Give the folder, or '
            f"its {DEFAULT_NAME}{INDEX}."
        )
    for name, shard in shards.items():
        _check_shard_name(f"the shard of {name!r}", shard)
    return Index(shards, notes)


def _check_shard_name(subject: str, shard: object) -> None:
    if not isinstance(shard, str) or not shard.isprintable() or not shard.strip("./"):
        raise FormatError(f"{subject} should be a file's name, not {shard!r:.80}")
    # Links are not resolved: Hugging Face's cache is made of links that lead out of the folder.
    path = PureWindowsPath(shard)  # This class parses both kinds of slash, and drives.
    if path.anchor or ".." in path.parts or "://" in shard:
        raise FormatError(f"{subject}, {shard!r}, is outside the index's folder")
