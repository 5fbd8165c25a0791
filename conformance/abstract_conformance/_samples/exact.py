"""Arrays of Python numbers, on which expected values are computed with plain loops.

NumPy only stores these and hands out single elements. It computes nothing here.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from abstract_api.backend import DType, HostArray, dtypes as dt

Index = tuple[int, ...]

FORMATS = {
    dt.float16: (11, -14, 15),
    dt.bfloat16: (8, -126, 127),
    dt.float32: (24, -126, 127),
    dt.float64: (53, -1022, 1023),
}
"""Bits of precision, and the least and greatest exponent of a normal number."""


def exact(values: Any) -> HostArray:
    """An array, or a number, as an array of Python numbers."""
    if not isinstance(values, np.ndarray):
        return np.array(values, dtype=object)
    return (values.astype(float) if values.dtype.name == "bfloat16" else values).astype(object)


def positions(shape: Sequence[int]) -> Iterator[Index]:
    """Every index of this shape, in row-major order."""
    return itertools.product(*map(range, shape))


def build(shape: Sequence[int], element: Callable[[Index], Any]) -> HostArray:
    """The array that holds `element(index)` at each index."""
    result = np.empty(shape, dtype=object)
    for index in positions(shape):
        result[index] = element(index)
    return result


def elements(x: HostArray) -> list[Any]:
    """The elements of `x`, in row-major order."""
    return [x[index] for index in positions(x.shape)]


def broadcast_shape(*shapes: Sequence[int]) -> Index:
    """The shape that these broadcast to."""
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(next((n for n in column if n != 1), 1) for column in columns)[::-1]


def stretched(shape: Sequence[int], index: Index) -> Index:
    """Where `index` of a broadcast result falls in an operand of this shape."""
    own = index[len(index) - len(shape) :]
    return tuple(0 if n == 1 else i for i, n in zip(own, shape, strict=True))


def each(f: Callable[..., Any]) -> Callable[..., HostArray]:
    """`f` on numbers, as a function on arrays that broadcasts."""

    def apply(*arrays: HostArray) -> HostArray:
        shape = broadcast_shape(*(x.shape for x in arrays))
        return build(shape, lambda i: f(*(x[stretched(x.shape, i)] for x in arrays)))

    return apply


def replaced(index: Sequence[int], axis: int, value: int) -> Index:
    """`index` with another value along one axis."""
    return tuple(value if i == axis % len(index) else n for i, n in enumerate(index))


def lane(x: HostArray, index: Index, axis: int) -> list[Any]:
    """The elements of `x` on the line through `index` along `axis`."""
    return [x[replaced(index, axis, i)] for i in range(x.shape[axis])]


def spacing(value: float, dtype: DType) -> float:
    """The distance between neighbouring floats of `dtype` around `value`: one ULP."""
    precision, lowest, _ = FORMATS[dt.real_dtype(dtype)]
    exponent = max(math.frexp(value)[1] - 1, lowest) if value else lowest
    return math.ldexp(1, exponent - precision + 1)


def largest(dtype: DType) -> float:
    """The greatest finite float of `dtype`."""
    precision, _, highest = FORMATS[dtype]
    return math.ldexp(2 - math.ldexp(1, 1 - precision), highest)


def rounded(value: Any, dtype: DType) -> Any:
    """The value of `dtype` that stands for `value`: integers wrap, and floats round to nearest."""
    if dtype is dt.bool:
        return bool(value)
    if dtype in dt.INTEGRAL:
        low, high = dt.integer_range(dtype)
        return (int(value) - low) % (high - low + 1) + low
    if dtype in dt.COMPLEX:
        value, part = complex(value), dt.real_dtype(dtype)
        return complex(rounded(value.real, part), rounded(value.imag, part))
    value = float(value)
    if not math.isfinite(value) or dtype is dt.float64:
        return value
    unit = spacing(value, dtype)
    nearest = abs(round(value / unit) * unit)
    return math.copysign(nearest if nearest <= largest(dtype) else math.inf, value)


def typed(values: Any, dtype: DType) -> HostArray:
    """Numbers, or nested lists of them, as a NumPy array of `dtype`."""
    array = exact(values)
    flat = [rounded(value, dtype) for value in elements(array)]
    return np.array(flat, dtype=dtype.numpy).reshape(array.shape)
