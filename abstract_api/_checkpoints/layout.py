"""How a checkpoint's files are named and indexed, which is how Hugging Face does it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import IO

from abstract_api._checkpoints.safetensors_format import MAX_HEADER_BYTES, json_object
from abstract_api.errors import FormatError

SUFFIX = ".safetensors"
INDEX = ".index.json"
"""What the index of a sharded checkpoint adds to the name that a single file would have."""
DEFAULT_NAME = f"model{SUFFIX}"
PICKLE_SUFFIXES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth")
FILE_SUFFIXES = (SUFFIX, ".json", ".npz", *PICKLE_SUFFIXES)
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


def write_index(file: IO[bytes], shards: Mapping[str, str], total_bytes: int) -> None:
    """Write an index that gives each tensor's shard."""
    index = {"metadata": {"total_size": total_bytes}, "weight_map": shards}
    file.write(json.dumps(index, indent=2).encode() + b"\n")


def read_index(file: IO[bytes]) -> dict[str, str]:
    """The shard of each tensor, as a path within the index's folder."""
    size = file.seek(0, os.SEEK_END)
    if size > MAX_HEADER_BYTES:
        raise FormatError(f"it has {size:,} bytes, which is too many for an index")
    file.seek(0)
    shards = json_object(file.read(size), "the index").get("weight_map")
    if not isinstance(shards, dict):
        raise FormatError(
            'it is not a checkpoint\'s index: it has no "weight_map" object. Give the folder, or '
            f"its {DEFAULT_NAME}{INDEX}."
        )
    for name, shard in shards.items():
        if not isinstance(shard, str) or not shard.isprintable() or not shard.strip("./"):
            raise FormatError(f"the shard of {name!r} should be a file's name, not {shard!r:.80}")
        # Links are not resolved: Hugging Face's cache is made of links that lead out of the folder.
        path = PureWindowsPath(shard)  # It knows both kinds of slash, and drives.
        if path.anchor or ".." in path.parts or "://" in shard:
            raise FormatError(f"the shard of {name!r}, {shard!r}, is outside the index's folder")
    return shards
