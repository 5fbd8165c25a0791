"""Reductions, running totals and matrix products."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from abstract_api import linalg
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import checked_axis
from abstract_api._array.shape.manipulation import along
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import same
from abstract_api._core.dtypes import DType
from abstract_api._core.shapes import element_count
from abstract_api._transforms.control.associative_scan import associative_scan
from abstract_api.errors import ShapeError
from abstract_api.interop._onnx.ops.elementwise import Div
from abstract_api.interop._onnx.ops.table import Static, op, register

register("Det", linalg.det)


def _reduction(name: str, reduce: Callable[..., Tensor]) -> None:
    """Register the op for `reduce(x, axis=, keepdims=)`."""

    def function(
        x: Tensor, axes: Static | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        listed = axes or (() if noop_with_empty_axes else range(x.ndim))
        axis = tuple(sorted({checked_axis(name, axis, x.ndim) for axis in listed}))
        return xp.astype(reduce(x, axis=axis, keepdims=bool(keepdims)), x.dtype, copy=False)

    register(name, function)


def _extreme(is_max: bool, x: Tensor, *, axis: tuple[int, ...], keepdims: bool) -> Tensor:
    """The greatest or the least element. Of none, it is the far end of the dtype's range."""
    if any(same(x.shape[i], 0) for i in axis):
        shape = [1 if i in axis else size for i, size in enumerate(x.shape)]
        x = xp.full(tuple(shape), dtype_range(x.dtype)[not is_max], dtype=x.dtype)
    return (xp.max if is_max else xp.min)(x, axis=axis, keepdims=keepdims)


def dtype_range(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value."""
    if dtype in dt.INTEGRAL:
        return dt.integer_range(dtype)
    return (False, True) if dtype is dt.bool else (-math.inf, math.inf)


def _mean(x: Tensor, *, axis: tuple[int, ...], keepdims: bool) -> Tensor:
    if x.dtype not in dt.INTEGRAL:
        return xp.mean(x, axis=axis, keepdims=keepdims)
    total = xp.sum(x, axis=axis, keepdims=keepdims)
    return Div(total, xp.asarray(element_count([x.shape[i] for i in axis]), dtype=total.dtype))


def _floats(x: Tensor) -> Tensor:
    return xp.astype(x, dt.float64) if x.dtype in dt.INTEGRAL else widened(x)


_reduction("ReduceSum", xp.sum)
_reduction("ReduceProd", xp.prod)
_reduction("ReduceMean", _mean)
_reduction("ReduceMax", functools.partial(_extreme, True))
_reduction("ReduceMin", functools.partial(_extreme, False))
_reduction("ReduceL1", lambda x, **how: xp.sum(xp.abs(x), **how))
_reduction("ReduceL2", lambda x, **how: linalg.vector_norm(_floats(x), **how))
_reduction("ReduceSumSquare", lambda x, **how: xp.sum(xp.square(widened(x)), **how))
_reduction("ReduceLogSum", lambda x, **how: xp.log(xp.sum(_floats(x), **how)))
_reduction("ReduceLogSumExp", lambda x, **how: xp.logsumexp(_floats(x), **how))


def _position(name: str, find: Callable[..., Tensor]) -> None:
    def function(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        if not select_last_index:
            return find(x, axis=axis, keepdims=bool(keepdims))
        from_end = find(xp.flip(x, axis=axis), axis=axis, keepdims=bool(keepdims))
        return xp.subtract(x.shape[axis] - 1, from_end)

    register(name, function)


_position("ArgMax", xp.argmax)
_position("ArgMin", xp.argmin)


def _running(name: str, accumulate: Callable[..., Tensor]) -> None:
    def function(x: Tensor, axis: Static, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        at = checked_axis(name, axis[0], x.ndim)
        x = xp.flip(x, axis=at) if reverse else x
        y = accumulate(x, axis=at, dtype=x.dtype, include_initial=bool(exclusive))
        y = y[along(at, slice(x.shape[at]))] if exclusive else y
        return xp.flip(y, axis=at) if reverse else y

    register(name, function)


_running("CumSum", xp.cumulative_sum)
_running("CumProd", xp.cumulative_prod)


@op
def LogCumSumExp(x: Tensor, *, axis: int = 0) -> Tensor:
    return xp.astype(associative_scan(xp.logaddexp, widened(x), axis=axis), x.dtype, copy=False)


@op
def MatMul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@op
def Gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    def scaled(x: Tensor, factor: float) -> Tensor:
        if x.dtype in dt.INTEGRAL:
            return x * int(factor) if factor % 1 == 0 else xp.astype(x, dt.float64) * factor
        return x if factor == 1 else x * factor

    if b.ndim != 2:
        raise ShapeError(f"Gemm: the second factor must be a matrix, not {b.spec}")
    y = scaled((a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b), alpha)
    y = y if c is None or not beta else y + scaled(c, beta)
    return xp.astype(y, a.dtype, copy=False)


@op
def Einsum(*xs: Tensor, equation: str) -> Tensor:
    return xp.astype(xp.einsum(equation.replace(" ", ""), *xs), xs[0].dtype, copy=False)
