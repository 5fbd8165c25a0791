"""What every backend must give for the op. `abstract-api conformance BACKEND -k swiglu` runs it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import mpmath

from abstract_api.backend import DType, dtypes
from abstract_api.errors import ShapeError
from abstract_conformance import Sample, each, ordinary, samples, typed


def _reference(x: Any) -> Any:
    """`x` is an array of Python numbers. The suite rounds the result to the dtype."""
    half = x.shape[-1] // 2
    return each(lambda g, v: g / (1 + mpmath.exp(-g)) * v)(x[..., :half], x[..., half:])


@samples("swiglu.gate", dtypes.REAL_FLOATING)
def _gate(dtype: DType) -> Iterator[Sample]:
    sample = partial(Sample, "swiglu(x)", dtype=dtype, imports="from abstract_swiglu import swiglu")
    for shape in (2,), (3, 4), (0, 6), (2, 0):
        yield sample({"x": ordinary(shape, dtype)}, _reference, ulps=4, smooth=True)
    ends = typed([-math.inf, math.inf, math.nan, 2, 2, 2], dtype)
    yield sample({"x": ends}, lambda x: [-0.0, math.inf, math.nan])
    yield sample({"x": ordinary((2, 3), dtype)}, ShapeError)
