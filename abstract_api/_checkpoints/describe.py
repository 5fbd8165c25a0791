"""What `abstract-api inspect` says about a checkpoint."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import closing

from abstract_api._checkpoints.formats import layout, safetensors_format
from abstract_api._checkpoints.reader import OpenCheckpoint
from abstract_api._core.specs import byte_count


def looks_like_checkpoint(path: str) -> bool:
    """Whether `path`, which is no sound graph file, was more likely meant as a checkpoint."""
    if "://" in path or os.path.isdir(path) or path.lower().endswith(layout.FILE_SUFFIXES):
        return True
    with open(path, "rb") as file:
        return safetensors_format.starts_a_file(file.read(9))


def describe_checkpoint(path: str) -> Iterator[str]:
    """A checkpoint's totals, metadata and tensors. What is tied is counted once."""
    with closing(OpenCheckpoint(path)) as reader:
        specs = [entry.spec for entry in reader.entries.values()]
        elements, size = sum(math.prod(s.shape) for s in specs), sum(map(byte_count, specs))
        yield f"{reader.path}: a checkpoint of {elements:,} elements, {size:,} bytes"
        for title, table in [("metadata", reader.metadata), ("strings", reader.strings)]:
            if table:
                yield f"{title}: {len(table):,}"
                yield from (f"  {key}: {value}" for key, value in sorted(table.items()))
        yield f"tensors: {len(reader.specs):,}"
        for name, spec in reader.specs.items():
            stored = reader.stored_as[name]
            yield f"  {name}: {spec}" + ("" if stored == name else f", tied to {stored}")
        if reader.unreadable:
            yield f"unreadable: {len(reader.unreadable):,}"
            yield from (f"  {reason}" for _, reason in sorted(reader.unreadable.items()))
