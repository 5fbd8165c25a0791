"""Looking at one part of a parallel context, whose tensors have no single value to check."""

from __future__ import annotations

from typing import Any

import numpy as np

import abstract_api as ab
from abstract_api.backend import HostArray


class _Reader(ab.ParallelContext):
    """Runs every part as the original does. Reading a tensor gives one of them."""

    def __init__(self, original: ab.ParallelContext, part: int) -> None:
        super().__init__(original.devices)
        self._part = part

    def to_numpy(self, native: Any) -> HostArray:
        return np.asarray(native[self._part])


def readers_of(context: ab.ParallelContext) -> list[ab.ImmediateContext]:
    """A context like this one for each of its parts, with nested contexts flattened."""
    return [_Reader(context, part) for part in range(ab.distributed.world_size(context))]
