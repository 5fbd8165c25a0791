"""Samples of reductions, and of running sums and products."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from abstract_api import errors
from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples import exact, numbers
from abstract_conformance._samples.inputs import (
    accumulated,
    awkward,
    floating,
    ordinary,
    unless_half,
)
from abstract_conformance._samples.sample import Sample, returning, samples

Reducer = Callable[[list[Any]], Any]


def _reduce(f: Reducer, axis: Any, keepdims: bool, x: HostArray) -> HostArray:
    listed = range(x.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
    axes = {a % x.ndim for a in listed}

    def project(index: exact.Index, kept: int) -> exact.Index:
        return tuple(
            kept if a in axes else n for a, n in enumerate(index) if keepdims or a not in axes
        )

    groups = exact.build(project(x.shape, 1), lambda _: [])
    for index in exact.positions(x.shape):
        groups[project(index, 0)].append(x[index])
    return exact.build(groups.shape, lambda index: f(groups[index]))


def _special_rows(dtype: DType) -> HostArray:
    if dtype in dt.COMPLEX:
        return exact.typed([[1j, complex(math.nan, math.nan), 2], [0, 0, 0], [1j, 1j, 1j]], dtype)
    if dtype not in dt.FLOATING:
        values = awkward(dtype).tolist()
        return exact.typed([[a, b, a] for a in values[-3:] for b in values], dtype)
    inf, nan = math.inf, math.nan
    rows = [[1, nan, 2], [nan, inf, nan], [inf, 1, 2], [-inf, 1, 2], [inf, -inf, 0], [-inf] * 3]
    return exact.typed([*rows, [0, 0, 0], [1, 3, 3], [2, 2, 2], [0.1, 0.1, 0.1]], dtype)


def define(
    name: str,
    f: Reducer,
    result: Callable[[DType], DType],
    *,
    ulps: float = 0,
    scale: float = 0,
    needs_elements: bool = False,
    one_axis: bool = False,
    extra: str = "",
    subject: str | None = None,
) -> None:
    """Register a reduction that means `f` on each group of elements."""

    @samples(subject or name)
    def generate(dtype: DType) -> Iterator[Sample]:
        if dtype in dt.COMPLEX and (needs_elements or name == "logsumexp"):
            yield Sample(f"ab.{name}(x)", {"x": ordinary((2,), dtype)}, errors.DTypeError)
            return
        out = result(dtype)
        # Integers that are taken as floats are rounded first, unless their spread is asked for.
        meaning = (
            f
            if out not in dt.FLOATING or dtype in dt.FLOATING or name in ("var", "std")
            else lambda xs: f([exact.rounded(x, out) for x in xs])
        )

        def sample(x: HostArray, axis: Any, keepdims: bool = False, smooth: bool = False) -> Sample:
            return Sample(
                f"ab.{name}(x, axis={axis}, keepdims={keepdims}{extra})",
                {"x": x},
                partial(_reduce, meaning, axis, keepdims),
                out,
                ulps=unless_half(out, ulps),
                scale=scale,
                signed_zeros=False,
                smooth=smooth,
            )

        x = ordinary((2, 3, 2), dtype)
        for axis in [None, 0, -2] + [(2, 0)] * (not one_axis):
            yield sample(x, axis, smooth=True)
            yield sample(x, axis, keepdims=True, smooth=axis == 0)
        if not one_axis:
            yield sample(x, ())
            yield Sample(f"ab.{name}(x, axis=(0, -3))", {"x": x}, errors.ShapeError)
        if name in ("max", "min", "argmax", "argmin", "any", "all"):
            # Long enough for the vectorised loops, in either direction.
            wide = np.resize(awkward(dtype)[1:], (70, 3))
            yield from (sample(wide, 0), sample(wide.T.copy(), 1))
        yield sample(ordinary((), dtype), None)
        yield sample(_special_rows(dtype), 1)
        empty = ordinary((0, 2), dtype)
        yield sample(empty, 1)
        if needs_elements:
            yield Sample(f"ab.{name}(x, axis=0)", {"x": empty}, errors.ShapeError)
        elif not (name == "mean" and dtype in dt.COMPLEX):  # Which parts are NaN is not specified.
            yield sample(empty, 0)
        yield Sample(f"ab.{name}(x, axis=3)", {"x": x}, errors.AxisError)


def _finite(values: list[Any]) -> bool:
    return all(map(cmath.isfinite, values))


def total(values: list[Any]) -> Any:
    """The sum, rounded once."""
    return (
        math.fsum(values)
        if values and isinstance(values[0], float) and _finite(values)
        else sum(values)
    )


def variance(correction: float, values: list[Any]) -> float:
    if len(values) <= max(correction, 0) or not _finite(values):
        return math.nan
    if isinstance(values[0], complex):
        return sum(
            variance(correction, part)
            for part in ([z.real for z in values], [z.imag for z in values])
        )
    mean = sum(map(Fraction, values)) / len(values)
    return float(
        sum((Fraction(x) - mean) ** 2 for x in values) / Fraction(len(values) - correction)
    )


def _logsumexp(values: list[Any]) -> Any:
    peak = numbers.extreme(max)(-math.inf, *values)
    return (
        peak + math.log(math.fsum(math.exp(x - peak) for x in values))
        if math.isfinite(peak)
        else peak
    )


def _first(pick: Callable[..., Any], values: list[Any]) -> int:
    best = numbers.extreme(pick)(*values)
    return next(i for i, x in enumerate(values) if x == best or numbers.is_nan(x))


def deviation(values: list[Any]) -> float:
    return math.sqrt(variance(0, values))


def _real(dtype: DType) -> DType:
    return dt.real_dtype(floating(dtype))


def _norm(order: float, values: list[Any]) -> Any:
    sizes = [float(abs(x)) for x in values]
    if order == 0:
        return sum(size != 0 for size in sizes)
    if order == math.inf or not _finite(sizes):
        return numbers.extreme(max)(0, *sizes)
    return float(
        sum(numbers.mp.mpf(size) ** order for size in sizes) ** (1 / numbers.mp.mpf(order))
    )


for _order in (0, 1, 2, 3, math.inf):
    _meaning, _extra = partial(_norm, _order), f", ord={_order}"
    define("linalg.vector_norm", _meaning, _real, ulps=8, extra=_extra, subject="vector_norm")
define("count_nonzero", lambda xs: sum(map(bool, xs)), lambda d: dt.int64)
define("sum", total, accumulated, ulps=4, scale=4)
define("prod", math.prod, accumulated, ulps=8)
define("max", lambda xs: numbers.extreme(max)(*xs), lambda d: d, needs_elements=True)
define("min", lambda xs: numbers.extreme(min)(*xs), lambda d: d, needs_elements=True)
define("argmax", partial(_first, max), lambda d: dt.int64, needs_elements=True, one_axis=True)
define("argmin", partial(_first, min), lambda d: dt.int64, needs_elements=True, one_axis=True)
define("any", any, lambda d: dt.bool)
define("all", all, lambda d: dt.bool)
define("mean", lambda xs: total(xs) / len(xs) if xs else math.nan, floating, ulps=4, scale=1)
define("var", partial(variance, 0), _real, ulps=8)
define("var", partial(variance, 1), _real, ulps=8, extra=", correction=1")
define("std", deviation, _real, ulps=8)
define("logsumexp", _logsumexp, floating, ulps=4, scale=1)


def _one_nan_among_many(code: str, dtype: DType) -> Iterator[Sample]:
    """Libraries hand large arrays to vectorised code, which may not keep NaN."""
    x = np.ones((2, 8192), dtype.numpy)
    x[1, 5000] = np.nan
    first = 8192 if "sum" in code else 1
    yield Sample(code, {"x": x}, returning([first, math.nan]), dtype)


for _name, _code in {
    "max": "ab.max(x, axis=1)",
    "min": "ab.min(x, axis=1)",
    "maximum": "ab.sum(ab.maximum(x, 0), axis=1)",
    "minimum": "ab.sum(ab.minimum(x, 2), axis=1)",
}.items():
    samples(_name, frozenset([dt.float32]))(partial(_one_nan_among_many, _code))


@samples("sum", dt.REAL)
def _long_and_typed_sums(dtype: DType) -> Iterator[Sample]:
    tenth = exact.typed(0.1 if dtype in dt.FLOATING else 100, dtype)
    code = "ab.sum(ab.broadcast_to(x, (20000, 2)) + 0, axis=0)"
    yield Sample(
        code,
        {"x": tenth},
        lambda x: [20000 * x[()]] * 2,
        accumulated(dtype),
        ulps=unless_half(dtype, 16),
    )
    x = exact.typed([100, 100, 100], dtype)
    yield Sample(f"ab.sum(x, dtype=ab.{dtype})", {"x": x}, lambda x: 300, dtype)


@samples("prod", dt.REAL_FLOATING)
def _products_with_zeros(dtype: DType) -> Iterator[Sample]:
    x = exact.typed([[0, 2, 3], [0, 0, 3], [1, 2, 3]], dtype)
    yield Sample(
        "ab.prod(x, axis=1)", {"x": x}, partial(_reduce, math.prod, 1, False), dtype, smooth=True
    )


def _running(f: Reducer, axis: int, initial: bool, x: HostArray) -> HostArray:
    shape = exact.replaced(x.shape, axis, x.shape[axis] + initial)
    return exact.build(shape, lambda i: f(exact.lane(x, i, axis)[: i[axis] + 1 - initial]))


def _cumulative(name: str, f: Reducer, scale: float) -> None:
    @samples(name)
    def generate(dtype: DType) -> Iterator[Sample]:
        x, zeros = ordinary((3, 5), dtype), exact.typed([1, 0, 1, 0, 1], dtype)
        cases = [
            (x, 0, False),
            (x, -1, True),
            (zeros, 0, False),
            (ordinary((0, 2), dtype), 0, True),
        ]
        for i, (values, axis, initial) in enumerate([*cases, (_special_rows(dtype), 1, False)]):
            yield Sample(
                f"ab.{name}(x, axis={axis}, include_initial={initial})",
                {"x": values},
                partial(_running, f, axis, initial),
                accumulated(dtype),
                ulps=unless_half(dtype, 4),
                scale=scale,
                signed_zeros=False,
                smooth=i < len(cases),
            )
        yield Sample(f"ab.{name}(x)", {"x": x}, errors.ArgumentError)


@samples("cumulative_sum", dt.REAL_FLOATING)
def _long_running_sum(dtype: DType) -> Iterator[Sample]:
    code = "ab.cumulative_sum(ab.broadcast_to(x, (5000,)))[999::1000]"
    yield Sample(
        code, {"x": exact.typed(1, dtype)}, lambda x: [1000, 2000, 3000, 4000, 5000], dtype
    )


@samples("finite_peak", dt.REAL_FLOATING)
def _finite_peak(dtype: DType) -> Iterator[Sample]:
    for rows, peaks in [([[-3, -1], [1, math.inf], [math.nan, 2]], [-1, 0, 0]), ([[], []], [0, 0])]:
        yield Sample(
            "run('finite_peak', x, axis=1)",
            {"x": exact.typed(rows, dtype)},
            returning(peaks),
            dtype,
        )


_cumulative("cumulative_sum", total, 4)
_cumulative("cumulative_prod", math.prod, 0)


def _recurrence(a: HostArray, b: HostArray) -> HostArray:
    def element(index: exact.Index) -> Any:
        row, last = index
        y = 0
        for i in range(last + 1):
            y = a[row, i] * y + b[row, i]
        return y

    return exact.build(b.shape, element)


@samples("linear_recurrence", dt.FLOATING)
def _linear_recurrence(dtype: DType) -> Iterator[Sample]:
    for shape in [(2, 0), (2, 1), (2, 7)]:
        inputs = {"a": ordinary(shape, dtype, 0, (-1, 1)), "b": ordinary(shape, dtype, 1)}
        code = "run('linear_recurrence', a, b, axis=-1)"
        yield Sample(
            code, inputs, _recurrence, dtype, ulps=unless_half(dtype, 4), scale=4, smooth=True
        )
