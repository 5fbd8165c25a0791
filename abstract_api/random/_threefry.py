"""Threefry-2x32, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011)."""

from __future__ import annotations

from abstract_api._array.conversion import BITCAST
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def threefry(key: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Encrypt pairs of uint32 words under `key`, with 20 rounds."""
    # Signed words wrap alike, and accelerators' libraries have few unsigned kernels.
    key, x, y = (BITCAST(words, dtype=dt.int32) for words in (key, first, second))
    schedule = [key[0], key[1]]
    schedule.append(schedule[0] ^ schedule[1] ^ _PARITY)
    x, y = x + schedule[0], y + schedule[1]
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = _rotate_left(y, distance) ^ x
        x, y = x + schedule[group % 3], y + (schedule[(group + 1) % 3] + group)
    return BITCAST(x, dtype=dt.uint32), BITCAST(y, dtype=dt.uint32)


def _rotate_left(x: Tensor, distance: int) -> Tensor:
    return (x << distance) | ((x >> (32 - distance)) & ((1 << distance) - 1))
