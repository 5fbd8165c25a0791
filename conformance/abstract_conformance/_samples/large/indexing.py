"""Large samples of gathering and scattering, with many repeated indices."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import Index
from abstract_conformance._samples.inputs import unless_half
from abstract_conformance._samples.large.arithmetic import wide
from abstract_conformance._samples.large.inputs import LONG, integers, lanes, noise, with_nans
from abstract_conformance._samples.large_sample import LargeSample, case, large_samples

_DTYPES = dt.int32, dt.bfloat16, dt.float32
# The shape of a table, the axis to index, and the shape of the indices.
_TABLES: list[tuple[Index, int, Index]] = [
    ((33,), 0, (LONG,)),
    ((LONG,), 0, (4099,)),
    ((131, 65), 0, (8, 129)),
    ((5, 131), 1, (4099,)),
    ((3, 37, 5), 1, (4099,)),
]


def _indices(shape: Index, size: int) -> HostArray:
    """Indices of both signs. A quarter are the same, as the padding among tokens is."""
    return np.where(integers(shape, 4, 1) == 0, size - 2, integers(shape, 2 * size) - size)


def _places(table: Index, axis: int, i: HostArray) -> HostArray:
    """Where in the flat table each selected element is."""
    return np.arange(math.prod(table)).reshape(table).take(i, axis)


def _updated(
    combine: Callable[[Any, Any], Any], x: HostArray, places: HostArray, y: HostArray
) -> HostArray:
    flat = wide(x).ravel().tolist()
    for place, update in zip(places.ravel().tolist(), wide(y).ravel().tolist(), strict=True):
        flat[place] = combine(flat[place], update)
    return np.reshape(flat, x.shape)


@large_samples("gather", *_DTYPES)
def _gather(dtype: DType) -> Iterator[LargeSample]:
    for table, axis, shape in _TABLES:
        x, i = noise(table, dtype), _indices(shape, table[axis])
        places, code = _places(table, axis, i), f"x[{':, ' * axis}i]"
        flat = wide(x).ravel().tolist()
        expected = np.reshape([flat[place] for place in places.ravel().tolist()], places.shape)
        yield case(code, {"x": x, "i": i}, expected, dtype)
        if dtype in dt.FLOATING:
            g = noise(places.shape, dtype, 1, (0, 1))
            slopes = _updated(operator.add, np.zeros(table), places, g)
            gradient, inputs = f"ab.vjp(lambda x: {code}, x)[1](g)", {"x": x, "i": i, "g": g}
            yield case(gradient, inputs, slopes, dtype, ulps=unless_half(dtype, 32))
    for shape, axis in lanes(dtype)[:8]:
        x, i = noise(shape, dtype), integers(shape, shape[axis], 1)
        index = tuple(i if a == axis else own for a, own in enumerate(np.indices(shape)))
        yield case(f"ab.take_along_axis(x, i, axis={axis})", {"x": x, "i": i}, x[index], dtype)


def _scatter(
    method: str, combine: Callable[[Any, Any], Any], dtype: DType
) -> Iterator[LargeSample]:
    def sample(key: str, x: HostArray, places: HostArray, **indices: HostArray) -> LargeSample:
        y = noise(places.shape, dtype, 1, (0, 1))
        y = with_nans(y, 4099) if method == "max" else y
        ulps = unless_half(dtype, 32) if method == "add" else 0
        inputs, expected = {"x": x, "y": y, **indices}, _updated(combine, x, places, y)
        return case(f"x.at[{key}].{method}(y)", inputs, expected, dtype, ulps=ulps)

    for table, axis, shape in _TABLES:
        x, i = noise(table, dtype, within=(0, 1)), _indices(shape, table[axis])
        yield sample(f"{':, ' * axis}i", x, _places(table, axis, i), i=i)
    i, j = integers((4099,), 33), integers((4099,), 37, 1)
    yield sample("i, j", noise((33, 37), dtype, within=(0, 1)), 37 * i + j, i=i, j=j)


large_samples("scatter", *_DTYPES)(partial(_scatter, "set", lambda old, new: new))
large_samples("scatter_add", *_DTYPES)(partial(_scatter, "add", operator.add))
large_samples("scatter_max", *_DTYPES)(
    partial(_scatter, "max", lambda old, new: new if new > old or new != new else old)
)
