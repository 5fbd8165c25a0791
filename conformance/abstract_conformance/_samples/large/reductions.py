"""Large samples of reductions, and of running sums and products."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import Index
from abstract_conformance._samples.inputs import accumulated, unless_half
from abstract_conformance._samples.large.arithmetic import (
    Combine,
    fold,
    greater,
    lesser,
    mapped,
    mean,
    running,
    total,
    wide,
)
from abstract_conformance._samples.large.inputs import integers, lanes, noise, with_nans
from abstract_conformance._samples.large_sample import LargeSample, case, large_samples

Maker = Callable[[Index, int, DType], HostArray]
Reference = Callable[[HostArray, int], HostArray]


def _positive(shape: Index, axis: int, dtype: DType) -> HostArray:
    """Terms that do not cancel, so that each result is held to its own size."""
    return noise(shape, dtype, within=(0, 0.5))


def _factors(shape: Index, axis: int, dtype: DType) -> HostArray:
    """Signs, and a few twos and halves, whose products are exact in any order."""
    x: HostArray = 1.0 - 2 * integers(shape, 2)
    draws = integers(shape, max(4, shape[axis] // 16), 1)
    x[draws == 0] *= 2
    x[draws == 1] *= 0.5 if dtype in dt.FLOATING else 1
    return x.astype(dtype.numpy)


def _rare(shape: Index, axis: int, dtype: DType) -> HostArray:
    """About one true value in a lane. In the last lane, only the last is true."""
    x: HostArray = np.moveaxis(integers(shape, shape[axis]) == 0, axis, -1).copy()
    x.reshape(-1, shape[axis])[-1] = [False] * (shape[axis] - 1) + [True]
    return np.moveaxis(x, -1, axis).astype(dtype.numpy)


def _contenders(shape: Index, axis: int, dtype: DType) -> HostArray:
    """Values whose extremes are tied, with NaNs in some of the lanes."""
    x = (integers(shape, max(3, shape[axis] // 3)) - 9).astype(dtype.numpy)
    return x if len(shape) == 1 else with_nans(x, 2 * shape[axis])


def _peaks(sign: int, shape: Index, axis: int, dtype: DType) -> HostArray:
    """Values with an extreme at the very end, which a kernel that drops a tail misses."""
    x: HostArray = wide(noise(shape, dtype)) + sign * 200 * _rare(shape, axis, dt.int64)
    return x.astype(dtype.numpy)


def _first(combine: Combine, x: HostArray, axis: int) -> HostArray:
    places = np.indices(x.shape)[axis]
    wins = (x == fold(combine, x, axis)) | (x != x)
    return fold(lesser, np.where(wins, places, x.size), axis)


def _variance(x: HostArray, axis: int) -> HostArray:
    centred = x - mean(x, axis)
    return mean(centred * centred, axis)


def _define(
    name: str,
    reference: Reference,
    makers: list[Maker],
    dtypes: list[DType],
    result: Callable[[DType], DType] = lambda dtype: dtype,
    ulps: float = 0,
) -> None:
    @large_samples(name.removeprefix("linalg."), *dtypes)
    def generate(dtype: DType) -> Iterator[LargeSample]:
        out, keeps = result(dtype), "" if name.startswith("cumulative") else ", keepdims=True"
        for i, make in enumerate(makers):
            for shape, axis in lanes(dtype)[: 3 if i else None]:
                x, code = make(shape, axis, dtype), f"ab.{name}(x, axis={axis}{keeps})"
                expected = reference(wide(x), axis)
                yield case(code, {"x": x}, expected, out, ulps=unless_half(out, ulps))


def _int64(dtype: DType) -> DType:
    return dt.int64


_FLOATS = [dt.bfloat16, dt.float32]
_SUMMED = [dt.bool, dt.int32, dt.float16, *_FLOATS, dt.float64, dt.complex64]
_define("sum", total, [_positive], _SUMMED, accumulated, 32)
_define("mean", mean, [_positive], _FLOATS, ulps=32)
_define("var", _variance, [_positive], _FLOATS, ulps=32)
_define("std", lambda x, a: mapped(math.sqrt, _variance(x, a)), [_positive], [dt.float32], ulps=32)
_define(
    "linalg.vector_norm",
    lambda x, axis: mapped(math.sqrt, total(x * x, axis)),
    [_positive],
    _FLOATS,
    ulps=32,
)
_define(
    "logsumexp",
    lambda x, axis: mapped(math.log, total(mapped(math.exp, x), axis)),
    [_positive],
    _FLOATS,
    ulps=32,
)
_define("prod", partial(fold, operator.mul), [_factors], [dt.int32, *_FLOATS], accumulated)
for _name, _combine, _sign in ("max", greater, 1), ("min", lesser, -1):
    _makers: list[Maker] = [_contenders, partial(_peaks, _sign)]
    _define(_name, partial(fold, _combine), _makers, [dt.int32, *_FLOATS])
    _define(f"arg{_name}", partial(_first, _combine), _makers, [dt.int32, *_FLOATS], _int64)
_define("any", partial(fold, greater), [_rare], [dt.bool, dt.float32], lambda dtype: dt.bool)
_define("all", partial(fold, lesser), [lambda *args: ~_rare(*args)], [dt.bool])
_define("count_nonzero", total, [_positive], [dt.bool], _int64)
_define("cumulative_sum", partial(running, operator.add), [_positive], _SUMMED, accumulated, 32)
_define(
    "cumulative_prod", partial(running, operator.mul), [_factors], [dt.int32, *_FLOATS], accumulated
)


@large_samples("sum", dt.int32, *_FLOATS)
def _over_several_axes(dtype: DType) -> Iterator[LargeSample]:
    x, out = _positive((15, 131, 35), 0, dtype), accumulated(dtype)
    for axes in (0, 1), (0, 2), (1, 2), (0, 1, 2):
        code, expected = f"ab.sum(x, axis={axes}, keepdims=True)", total(wide(x), *axes)
        yield case(code, {"x": x}, expected, out, ulps=unless_half(out, 32))


@large_samples("linear_recurrence", dt.float32)
def _linear_recurrence(dtype: DType) -> Iterator[LargeSample]:
    a, b = noise((3, 4099), dtype, 0, (-1, 1)), noise((3, 4099), dtype, 1)
    factors, y = wide(a), wide(b)
    for i in range(1, y.shape[1]):
        y[:, i] += factors[:, i] * y[:, i - 1]
    code = "run('linear_recurrence', a, b, axis=-1)"
    yield case(code, {"a": a, "b": b}, y, dtype, ulps=8, cancels=True)
