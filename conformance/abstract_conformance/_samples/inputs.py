"""Inputs for samples: ordinary seeded values, and the awkward ones of each dtype.

Samples share these arrays, so backends get only copies of them.
"""

from __future__ import annotations

import functools
import math
import random

from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import FORMATS, build, each, largest, typed


@functools.lru_cache(maxsize=4096)
def ordinary(
    shape: tuple[int, ...], dtype: DType, seed: int = 0, within: tuple[float, float] = (-2, 2)
) -> HostArray:
    """Unremarkable values. Floats lie apart, so that max and sort are smooth around them."""
    source = random.Random(f"{tuple(shape)} {seed}")
    if dtype not in dt.FLOATING:
        low, high = (0, 1) if dtype is dt.bool else (0, 9) if dtype in dt.UNSIGNED else (-9, 9)
        return typed(build(shape, lambda _: source.randint(low, high)), dtype)
    if dtype in dt.COMPLEX:
        real = ordinary(shape, dt.float64, seed, within)
        imag = ordinary(shape, dt.float64, ~seed, (-1, 1))
        return typed(each(complex)(real, imag), dtype)
    count = math.prod(shape)
    steps = [(i + source.uniform(0.2, 0.8)) / count for i in range(count)]
    source.shuffle(steps)
    return typed(build(shape, lambda _: within[0] + (within[1] - within[0]) * steps.pop()), dtype)


@functools.lru_cache(maxsize=32)
def awkward(dtype: DType) -> HostArray:
    """A vector of the values that go wrong: NaN, infinities, zeros, halves and extremes."""
    if dtype is dt.bool:
        return typed([False, True], dtype)
    if dtype in dt.INTEGRAL:
        low, high = dt.integer_range(dtype)
        width = dtype.bits
        near = [0, 1, 2, 3, 7, width - 1, width, width + 1]
        near += [high // 2, high // 2 + 1, high - 1, high]
        return typed(near + ([-1, -2, -7, low + 1, low] if low else []), dtype)
    if dtype in dt.COMPLEX:
        parts = [math.nan, 0.0, -0.0, 1e-4, 0.5, -1.0, 2.5, -7.25, math.inf, -math.inf]
        return typed([complex(a, b) for a in parts for b in parts], dtype)
    tiny = math.ldexp(1, FORMATS[dtype][1])
    sizes = [0.0, tiny, 1e-4, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 7.25, 100.0, largest(dtype), math.inf]
    return typed([math.nan, *sizes, *(-size for size in sizes)], dtype)


def floating(dtype: DType) -> DType:
    """The dtype in which ops on floats take this one."""
    return dtype if dtype in dt.FLOATING else dt.float32


def complex_of(dtype: DType) -> DType:
    """The dtype of a complex result made from this one."""
    return dt.complex128 if dt.real_dtype(dtype) is dt.float64 else dt.complex64


def accumulated(dtype: DType) -> DType:
    """The dtype of a sum or a product of this one."""
    return dtype if dtype in dt.FLOATING else dt.uint64 if dtype in dt.UNSIGNED else dt.int64


def unless_half(dtype: DType, ulps: float) -> float:
    """A tolerance. 16-bit floats are computed in float32 and rounded once, so they get one ULP."""
    return min(ulps, 1) if dtype in dt.HALF else ulps
