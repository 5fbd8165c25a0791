"""Large seeded inputs, and the shapes to try them in."""

from __future__ import annotations

import math
import random

import numpy as np

from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import Index

# Kernels change algorithm at 32, 128, 4,096 and 65,536 elements. These lengths are just past
# those, and odd, so that every block size leaves a tail.
LONG = 65_543
_FEW_LANES: list[tuple[Index, int]] = [((37, 131), 1), ((4099, 3), 0), ((LONG,), 0)]
_MORE_LANES: list[tuple[Index, int]] = [
    ((5, 33), 1),
    ((33, 5), 0),
    ((131, 37), 0),
    ((17, 4099), 1),
    ((15, 131, 35), 1),
    ((2, LONG), 1),
    ((LONG, 2), 0),
    # More lanes than fit in one dimension of a CUDA grid.
    ((LONG, 2), 1),
    ((2, LONG), 0),
]


def lanes(dtype: DType) -> list[tuple[Index, int]]:
    """Shapes, each with an axis to work along. To save time, only float32 gets them all."""
    return _FEW_LANES + _MORE_LANES * (dtype is dt.float32)


def integers(shape: Index, bound: int, seed: int = 0) -> HostArray:
    """Random int64 values from 0 up to `bound`."""
    data = random.Random(f"{shape} {seed}").randbytes(4 * math.prod(shape))
    return np.frombuffer(data, "<u4").astype(np.int64).reshape(shape) % bound


def noise(
    shape: Index, dtype: DType, seed: int = 0, within: tuple[float, float] = (-2, 2)
) -> HostArray:
    """Random values, with no period in which a misplaced block could hide."""
    if dtype in dt.COMPLEX:
        real, imag = (noise(shape, dt.float64, s, within) for s in (seed, ~seed))
        return (real + 1j * imag).astype(dtype.numpy)
    if dtype not in dt.FLOATING:
        bound = 2 if dtype is dt.bool else 100
        return (integers(shape, bound, seed) - 30 * (dtype in dt.SIGNED)).astype(dtype.numpy)
    low, high = within
    return (low + (high - low) * integers(shape, 2**32, seed) / 2**32).astype(dtype.numpy)


def with_nans(x: HostArray, one_in: int) -> HostArray:
    """`x` with NaNs of both signs among its values, if it can hold them."""
    if dt.as_dtype(x.dtype) not in dt.REAL_FLOATING:
        return x
    x, draws = x.copy(), integers(x.shape, 2 * one_in, seed=99)
    x[draws == 0], x[draws == 1] = math.nan, -math.nan
    return x


def with_ties(shape: Index, dtype: DType, seed: int = 0) -> HostArray:
    """Values that often repeat. Floats include infinities, and zeros and NaNs of both signs."""
    if dtype not in dt.FLOATING:
        return noise(shape, dtype, seed)
    x, draws = noise(shape, dtype, seed), integers(shape, 32, seed + 1)
    for draw, value in enumerate([0.0, -0.0, math.inf, -math.inf, 1, 1, -1.5]):
        x[draws == draw] = value
    return with_nans(x, 16)
