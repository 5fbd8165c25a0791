"""Functions of one variable, given by samples or by coefficients."""

from __future__ import annotations

from typing import Any, Literal

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import assignable, widened
from abstract_api._array.define.arguments import check_choice, sizes_agree
from abstract_api._array.define.op import as_tensors, common_dtype, device_of, tensors_of
from abstract_api._array.index.gathering import zero_if
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Dim, bounds, larger, same, smaller
from abstract_api._core.promotion import promote
from abstract_api._numerics.precision import working_floats
from abstract_api.errors import ArgumentError, ShapeError

_MOST_ROWS = 64
"""A convolution makes this many copies of its longer vector at a time."""


def interp(
    x: Operand,
    xp: Operand,
    fp: Operand,
    left: Operand | None = None,
    right: Operand | None = None,
    period: float | None = None,
) -> Tensor:
    """At `x`, the broken line through the points `(xp, fp)`, where `xp` rises.

    Beyond its ends it is `left` and `right`, by default the end values; or it repeats by `period`.
    Points out of order raise `IndexingError`.
    """
    dtype, (at, knots, values) = working_floats(x, xp, fp)
    return _interp(at.real, knots.real, values, left, right, period).astype(dtype)


def _interp(x: Tensor, knots: Tensor, values: Tensor, left: Any, right: Any, period: Any) -> Tensor:
    if knots.ndim != 1 or same(knots.size, 0) or not sizes_agree(x, knots.shape, values.shape):
        raise ShapeError(
            f"interp: `xp` and `fp` are vectors of one length, not {knots.spec} and {values.spec}"
        )
    if period is not None:
        if not (period := abs(period)):
            raise ArgumentError("interp: `period` cannot be 0")
        order = xp.argsort(knots % period)
        x, knots, values = x % period, (knots % period)[order], values[order]
        knots = xp.concat([knots[-1:] - period, knots, knots[:1] + period])
        values = xp.concat([values[-1:], values, values[:1]])
    zero = zero_if(knots[1:] >= knots[:-1], "interp: `xp` must rise. Sort it, and `fp` with it.")
    last, is_before, is_after = knots.shape[0] - 1, x < knots[0], x > knots[-1]
    i = xp.clip(xp.searchsorted(knots, x, side="right") - 1 + zero, 0, larger(last - 1, 0))
    j = xp.minimum(i + 1, last)
    width, offset = knots[j] - knots[i], xp.where(is_before | is_after, 0, x - knots[i])
    y = values[i] + offset / xp.where(width > 0, width, 1) * (values[j] - values[i])
    y = xp.where(xp.isinf(values[i]) & ~xp.isnan(x), values[i] + values[j], y)
    # At a knot the value is exact, even if its neighbour's is not finite.
    y = xp.where((x == knots[i]) & ~xp.isfinite(y), values[i], y)
    y = xp.where((x == knots[-1]) & (y != values[-1]), values[-1], y)
    y = xp.where(is_before, values[0] if left is None else assignable(left, y), y)
    return xp.where(is_after, values[-1] if right is None else assignable(right, y), y)


def polyval(p: Operand, x: Operand) -> Tensor:
    """At `x`, the polynomial whose coefficients lie along `p`, highest power first."""
    operands = as_tensors((p, x))
    dtype, device = common_dtype(operands), device_of(operands)
    coefficients, at = (widened(xp.asarray(v, dtype=dtype, device=device)) for v in operands)
    if not coefficients.ndim:
        raise ShapeError("polyval: `p` needs an axis of coefficients")
    shape = xp.broadcast_shapes(coefficients.shape[1:], at.shape)
    y = xp.zeros(shape, dtype=at.dtype, device=device)
    for i, coefficient in enumerate(xp.unstack(coefficients)):
        y = (y * at if i else y) + coefficient
    return xp.astype(y, dtype, copy=False)


def convolve(a: Operand, v: Operand, mode: Literal["full", "same", "valid"] = "full") -> Tensor:
    """The convolution of two vectors, by direct sums.

    "full" has every overlap, "same" the length of the longer, and "valid" only whole overlaps.
    """
    x, w = (y if y.ndim else y[None] for y in tensors_of((a, v)))
    if x.ndim != 1 or w.ndim != 1 or same(x.size * w.size, 0):
        raise ShapeError(f"convolve: takes two vectors with elements, not {x.spec} and {w.spec}")
    check_choice("convolve", "mode", mode, ("full", "same", "valid"))
    if bounds(x.size - w.size)[1] < 0 or isinstance(w.size, Dim):
        x, w = w, x
    dtype, short, long = common_dtype((x, w)), smaller(x.size, w.size), larger(x.size, w.size)
    working = promote(dtype, dt.float32) if dtype in dt.FLOATING else promote(dtype, dt.uint8)
    full = _overlapping(xp.astype(x, dt.int64 if dtype is dt.bool else working), w)
    start, length = {
        "full": (0, long + short - 1),
        "same": ((short - 1) // 2, long),
        "valid": (short - 1, long - short + 1),
    }[mode]
    return xp.astype(xp.reshape(full[start : start + length], (length,)), dtype)


def _overlapping(x: Tensor, w: Tensor) -> Tensor:
    """The full convolution. Only real products are added, so an infinity meets no padding."""
    count = int(w.size)
    if count > _MOST_ROWS:
        half = count // 2
        first, second = _overlapping(x, w[:half]), _overlapping(x, w[half:])
        return xp.pad(first, (0, count - half)) + xp.pad(second, (half, 0))
    # Read with rows that are one shorter, each row of products moves right by its number.
    rows, length = xp.pad(w[:, None] * x, ((0, 0), (0, count))), x.size + count - 1
    return xp.sum(
        xp.reshape(xp.flatten(rows)[: count * length], (count, length)), axis=0, dtype=x.dtype
    )
