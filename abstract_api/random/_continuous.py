"""Samplers of floats."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

from abstract_api import linalg
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import BITCAST
from abstract_api._array.define.arguments import check_choice, sizes_agree
from abstract_api._array.define.op import floats_of
from abstract_api._array.shape.manipulation import ShapeLike
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import DType
from abstract_api._core.shapes import Shape
from abstract_api.errors import ArgumentError, ShapeError
from abstract_api.random._arguments import (
    beside,
    checked_dtype,
    checked_key,
    checked_shape,
    is_number,
)
from abstract_api.random._keys import bits
from abstract_api.random._multiply_add import multiply_add
from abstract_api.random._quantiles import TAIL, central_quantile, inverse_erf, tail_quantile

_MANTISSA_BITS = {dt.bfloat16: 7, dt.float16: 10, dt.float32: 23, dt.float64: 52}


def drawn_in(dtype: DType) -> DType:
    """The dtype to draw in. A 16-bit uniform has too few values to reach a distribution's tails."""
    return dt.float64 if dtype is dt.float64 else dt.float32


def unit(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """Uniform in [0, 1): a random mantissa under the exponent of 1, less 1."""
    mantissa = _MANTISSA_BITS[dtype]
    drawn = 8 if mantissa < 8 else dtype.bits
    words = bits(key, shape, dt.integer_dtype(drawn, signed=False))
    words = xp.astype(words, dt.integer_dtype(dtype.bits, signed=True))
    one = (1 << (dtype.bits - 2)) - (1 << mantissa)
    return BITCAST((words >> (drawn - mantissa)) & ((1 << mantissa) - 1) | one, dtype=dtype) - 1


def uniform(
    key: Tensor,
    shape: ShapeLike = (),
    dtype: DType | None = None,
    minval: Operand = 0.0,
    maxval: Operand = 1.0,
) -> Tensor:
    """Floats spread evenly from `minval` to `maxval`. Tensor bounds in the wrong order give NaN.

    Each is a draw from below `maxval`, rounded to the nearest float, which may be `maxval` itself.
    """
    key, dtype = checked_key("uniform", key), checked_dtype("uniform", dtype, dt.REAL_FLOATING)
    low = beside(key, "uniform", "minval", minval, dtype)
    high = beside(key, "uniform", "maxval", maxval, dtype)
    u = unit(key, checked_shape("uniform", shape, minval=low.shape, maxval=high.shape), dtype)
    if numbers := _numbers(minval, maxval):
        if not 0 <= numbers[1] - numbers[0] <= float(xp.finfo(dtype).max):
            raise ArgumentError(
                f"random.uniform: needs minval <= maxval, a finite {dtype} apart, "
                f"not {minval} and {maxval}"
            )
        if numbers == (0, 1):
            return u
    bounds: tuple[Any, Any] = minval, maxval
    for bound in bounds:
        if is_number(bound) and not abs(float(bound)) <= float(xp.finfo(dtype).max):
            raise ArgumentError(
                f"random.uniform: the bound {bound} is not a finite {dtype}, whose largest is "
                f"{xp.finfo(dtype).max}. Use a smaller bound or a wider dtype."
            )
    x = u * (high - low) + low if dtype in dt.HALF else multiply_add(u, high - low, low)
    x = xp.where(x < low, low, x)
    return x if numbers else xp.where(low <= high, x, math.nan)


def normal(key: Tensor, shape: ShapeLike = (), dtype: DType | None = None) -> Tensor:
    """Floats from the normal distribution with mean 0 and variance 1."""
    key, dtype = checked_key("normal", key), checked_dtype("normal", dtype, dt.REAL_FLOATING)
    u = unit(key, checked_shape("normal", shape), drawn_in(dtype))
    above_minus_one = float(xp.finfo(u.dtype).eps) / 2 - 1
    return xp.astype(math.sqrt(2) * inverse_erf(2 * u + above_minus_one), dtype, copy=False)


def _from_unit(
    name: str, key: Tensor, shape: ShapeLike, dtype: DType | None, f: Callable[[Tensor], Tensor]
) -> Tensor:
    key, dtype = checked_key(name, key), checked_dtype(name, dtype, dt.REAL_FLOATING)
    return xp.astype(f(unit(key, checked_shape(name, shape), drawn_in(dtype))), dtype, copy=False)


def exponential(key: Tensor, shape: ShapeLike = (), dtype: DType | None = None) -> Tensor:
    """Floats with the density `exp(-x)`, from 0 up."""
    return _from_unit("exponential", key, shape, dtype, lambda u: -xp.log1p(-u))


def gumbel(key: Tensor, shape: ShapeLike = (), dtype: DType | None = None) -> Tensor:
    """Floats from the standard Gumbel distribution."""

    def quantile(u: Tensor) -> Tensor:
        return -xp.log(-xp.log(u + float(xp.finfo(u.dtype).smallest_normal)))

    return _from_unit("gumbel", key, shape, dtype, quantile)


def laplace(key: Tensor, shape: ShapeLike = (), dtype: DType | None = None) -> Tensor:
    """Floats with the density `exp(-abs(x)) / 2`."""

    def quantile(u: Tensor) -> Tensor:
        signed = 2 * u + (float(xp.finfo(u.dtype).eps) / 2 - 1)
        return xp.sign(signed) * xp.log1p(-abs(signed))

    return _from_unit("laplace", key, shape, dtype, quantile)


def multivariate_normal(
    key: Tensor,
    mean: Operand,
    cov: Operand,
    shape: ShapeLike | None = None,
    dtype: DType | None = None,
    method: Literal["cholesky", "eigh", "svd"] = "cholesky",
) -> Tensor:
    """Normal vectors with a `mean` (..., n) and a covariance (..., n, n), as `(*shape, n)`.

    The dtype is by default theirs. A singular covariance needs the method "eigh" or "svd", and
    one that is no covariance gives NaN.
    """
    name = "multivariate_normal"
    key = checked_key(name, key)
    given = beside(key, name, "mean", mean, dtype), beside(key, name, "cov", cov, dtype)
    centre, spread = floats_of(*given)
    dtype = checked_dtype(name, centre.dtype, dt.REAL_FLOATING)
    if not centre.ndim or not sizes_agree(centre, spread.shape[-2:], centre.shape[-1:] * 2):
        raise ShapeError(
            f"random.{name}: a mean of {centre.spec} and a covariance of {spread.spec} do not fit"
        )
    check_choice(f"random.{name}", "method", method, ("cholesky", "eigh", "svd"))
    sizes = checked_shape(name, shape, mean=centre.shape[:-1], cov=spread.shape[:-2])
    factor = (linalg.cholesky if method == "cholesky" else linalg.sqrtm)(
        xp.astype(spread, drawn_in(dtype))
    )
    noise = normal(key, (*sizes, centre.shape[-1]), factor.dtype)
    scaled = noise @ factor.mT if factor.ndim == 2 else (factor @ noise[..., None])[..., 0]
    return xp.astype(centre + scaled, dtype, copy=False)


def truncated_normal(
    key: Tensor,
    lower: Operand,
    upper: Operand,
    shape: ShapeLike | None = None,
    dtype: DType | None = None,
) -> Tensor:
    """Standard normal floats, given that they lie strictly between `lower` and `upper`.

    The bounds may be infinite, or any distance into a tail. Tensor bounds in the wrong order give
    NaN.
    """
    name = "truncated_normal"
    key, dtype = checked_key(name, key), checked_dtype(name, dtype, dt.REAL_FLOATING)
    low = beside(key, name, "lower", lower, drawn_in(dtype))
    high = beside(key, name, "upper", upper, drawn_in(dtype))
    numbers = _numbers(lower, upper)
    if numbers and not numbers[0] < numbers[1]:
        raise ArgumentError(f"random.{name}: needs lower < upper, not {lower} and {upper}")
    u = unit(key, checked_shape(name, shape, lower=low.shape, upper=high.shape), low.dtype)

    x = central_quantile(u, low, high)
    if not (numbers and numbers[0] < TAIL and numbers[1] > -TAIL):
        left = high <= -TAIL
        near, far = xp.where(left, -high, low), xp.where(left, -low, high)
        in_tail = near >= TAIL
        # Bounds outside the tail are replaced, as their NaNs would reach the gradient.
        near, far = xp.where(in_tail, near, TAIL), xp.where(in_tail, far, math.inf)
        mirrored = 1 - float(xp.finfo(u.dtype).eps) - u
        tail = tail_quantile(xp.where(left, mirrored, u), near, far)
        x = xp.where(in_tail, xp.where(left, -tail, tail), x)

    first, last = (xp.astype(xp.stop_gradient(bound), dtype) for bound in (low, high))
    inside = xp.clip(xp.astype(x, dtype), xp.nextafter(first, last), xp.nextafter(last, first))
    return inside if numbers else xp.where(low <= high, inside, math.nan)


def _numbers(first: Any, second: Any) -> tuple[float, float] | None:
    return (float(first), float(second)) if is_number(first) and is_number(second) else None
