"""Keeping the C heap near the size of what is alive, while a sharded model passes through it.

glibc cannot give one of torch's aligned allocations the gap that another of the same size has left.
Each step would so grow the heap towards the size of the whole model, which sharding is to avoid.
"""

from __future__ import annotations

import ctypes
import math
import sys

import numpy as np
import torch

_LARGE_BYTES, _ALIGNMENT = 1 << 18, 64
# To fault the pages in again costs a small part of what it takes to reduce this much.
_BYTES_BETWEEN_TRIMS = 32 << 20


def receiving_buffer(like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """`like.new_empty(shape)`. A large one comes from NumPy, whose allocations do fit such gaps."""
    count = math.prod(shape) * like.itemsize
    if not like.is_cpu or count < _LARGE_BYTES:
        return like.new_empty(shape)
    raw = np.empty(count + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return torch.from_numpy(raw[start : start + count]).view(like.dtype).view(shape)


class Trimmer:
    """Hands the gaps that whole gradients leave back to the system, now and then."""

    def __init__(self) -> None:
        libc = ctypes.CDLL(None) if sys.platform == "linux" else None
        self._trim, self._bytes = getattr(libc, "malloc_trim", None), 0

    def count(self, spent: torch.Tensor) -> None:
        """Take note of a tensor that is about to be freed."""
        self._bytes += spent.nbytes if spent.is_cpu else 0
        if self._trim and self._bytes >= _BYTES_BETWEEN_TRIMS:
            self._bytes = 0
            self._trim(0)
