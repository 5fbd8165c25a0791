"""What the reader of each format gives: tensors that are described, and not yet read."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from abstract_api._core.host import HostArray
from abstract_api._core.specs import TensorSpec


class Entry(NamedTuple):
    """A stored tensor."""

    spec: TensorSpec
    read: Callable[[], HostArray]
    """Gives a fresh array that is aligned and writable, which a backend takes without a copy."""
    read_span: Callable[[int, int], HostArray] | None = None
    """If it is stored in pieces: gives a run of it, flattened, and reads only the pieces needed."""


class Contents(NamedTuple):
    """What is in a file, or in all the shards of a checkpoint."""

    entries: dict[str, Entry]
    metadata: dict[str, str]
    unreadable: dict[str, str]
    """For each stored array of a dtype that tensors do not have, a sentence that says so."""
    widened: dict[str, Entry]
    """Those of `unreadable` that float32 holds exactly, read as float32."""
    checksum: str | None = None
    """The header's checksum, which covers the whole file. Only a file that we wrote has one."""
