"""Samples with too many terms to add sequentially, or with terms of extreme size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import typed
from abstract_conformance._samples.inputs import accumulated, floating, unless_half
from abstract_conformance._samples.sample import Sample, returning, samples
from abstract_conformance._samples.small.reductions import deviation, variance

_SINGLE = frozenset([dt.float32, dt.complex64])
_N = 100_000


def _tenth(dtype: DType) -> HostArray:
    return typed(0.1 + 0.3j if dtype in dt.COMPLEX else 0.1, dtype)


def _spread(*shape: int) -> str:
    """Code for the scalar `x` in every element of a dense array."""
    return f"ab.asarray(ab.broadcast_to(x, {shape}), copy=True)"


def _long(code: str, dtype: DType, reference: Callable[[Any], Any], ulps: float) -> Sample:
    """A sample of `x`, a tenth, which `reference` gets as a number."""
    inputs, ulps = {"x": _tenth(dtype)}, unless_half(dtype, ulps)
    return Sample(code, inputs, lambda x: reference(x[()]), dtype, ulps=ulps, large=True)


@samples("scatter_add", _SINGLE | dt.HALF)
def _into_one_place(dtype: DType) -> Iterator[Sample]:
    n = 20_000
    for code, reference in [
        (f"ab.ones(2, dtype=x.dtype).at[ab.full({n}, -1)].add(x)", lambda x: [1, 1 + n * x]),
        (
            f"ab.zeros((2, 2), dtype=x.dtype).at[ab.arange({n}) % 2].add(x)",
            lambda x: [[n / 2 * x] * 2] * 2,
        ),
        # The table has more rows than there are updates.
        (
            f"ab.ones((2, {n}, 2), dtype=x.dtype).at[1, ab.arange({n}) // {n - 1} - 2].add(x)"
            "[1, -3:, 1]",
            lambda x: [1, 1 + (n - 1) * x, 1 + x],
        ),
    ]:
        yield _long(code, dtype, reference, 4)


@samples("gather", dt.HALF | {dt.float32})
def _gradient_of_one_row(dtype: DType) -> Iterator[Sample]:
    code = "d(lambda table: table[ab.full(20_000, 1)] * x, ab.zeros((2, 2), dtype=x.dtype))"
    yield _long(code, dtype, lambda x: [[0, 0], [20_000 * x] * 2], 4)


def _along_each_axis(name: str, reference: Callable[[Any], Any], dtype: DType) -> Iterator[Sample]:
    for operand, axis in [
        (_spread(_N, 2), 0),
        (f"{_spread(_N, 2)}.T", 1),
        (_spread(400, 2, _N // 400), (0, 2)),
    ]:
        yield _long(f"ab.{name}({operand}, axis={axis})", dtype, lambda x: [reference(x)] * 2, 32)


samples("sum", _SINGLE)(partial(_along_each_axis, "sum", lambda x: _N * x))
samples("mean", _SINGLE)(partial(_along_each_axis, "mean", lambda x: x))
samples("vector_norm", frozenset([dt.float32]))(
    partial(_along_each_axis, "linalg.vector_norm", lambda x: math.sqrt(_N) * x)
)


@samples("cumulative_sum", _SINGLE)
def _running_down_columns(dtype: DType) -> Iterator[Sample]:
    code = f"ab.cumulative_sum({_spread(_N, 2)}, axis=0)[-1]"
    yield _long(code, dtype, lambda x: [_N * x] * 2, 32)


@samples("matmul", _SINGLE)
def _thin_products(dtype: DType) -> Iterator[Sample]:
    n = 30_001
    ones = f"ab.ones({n}, dtype=x.dtype)"
    for code in [
        f"{ones} @ {_spread(n, 3)}",
        f"{_spread(n, 3)}.T @ {ones}",
        f"({_spread(3, 1, n)}[..., ::-1] @ {ones}[None, :, None])[:, 0, 0]",
    ]:
        yield _long(code, dtype, lambda x: [n * x] * 3, 256)


def _spreads(name: str, f: Callable[[list[Any]], float], dtype: DType) -> Iterator[Sample]:
    offset = typed([1000.1, 1000.2, 1000.4, 1000.7], dtype)
    code = f"ab.{name}(ab.tile(x[:, None], ({_N // 4}, 2)), axis=0)"
    yield Sample(code, {"x": offset}, lambda x: [f(x.tolist())] * 2, dtype, ulps=32, large=True)


samples("var", frozenset([dt.float32]))(partial(_spreads, "var", partial(variance, 0)))
samples("std", frozenset([dt.float32]))(partial(_spreads, "std", deviation))


@samples("std", dt.FLOATING - {dt.float16})
def _squares_out_of_range(dtype: DType) -> Iterator[Sample]:
    real = dt.real_dtype(dtype)
    for exponent in (600, -600) if real is dt.float64 else (70, -90):
        unit = math.ldexp(1, exponent)
        x = typed([unit, 7 * unit] * 2, dtype)
        yield Sample("ab.std(x)", {"x": x}, returning(3 * unit), real, ulps=unless_half(real, 8))
        slopes = returning([-0.25, 0.25] * 2)
        yield Sample("d(ab.std, x)", {"x": x}, slopes, dtype, ulps=8, signed_zeros=False)


@samples("var", frozenset([dt.float32]))
def _sum_of_squares_out_of_range(dtype: DType) -> Iterator[Sample]:
    x = typed([2.0**63, -(2.0**63)] * 4, dtype)
    yield Sample("ab.var(x)", {"x": x}, returning(2.0**126), dtype, ulps=8)
    yield Sample("d(ab.var, x * 4)", {"x": x}, lambda x: x, dtype, ulps=8)


def _narrow(name: str, dtype: DType) -> Iterator[Sample]:
    """Enough elements, of a dtype that must be cast, to be reduced a block at a time."""
    rows = 100_001
    expected, result = {
        "sum": ([rows, 0, rows], accumulated(dtype)),
        "mean": ([1, 0, 1], floating(dtype)),
        "prod": ([1, 0, 1], accumulated(dtype)),
        "any": ([True, False, True], dt.bool),
    }[name]
    code = f"ab.{name}(ab.tile(x, ({rows}, 1)), axis=0)"
    yield Sample(code, {"x": typed([1, 0, 1], dtype)}, returning(expected), result, large=True)


for _name in "sum", "mean", "prod", "any":
    samples(_name, frozenset([dt.bool, dt.uint8, dt.bfloat16]))(partial(_narrow, _name))
