"""A multiply-add with one rounding, as XLA computes it, from ops that each round.

The method is Boldo and Melquiond's, "Emulation of a FMA and correctly rounded sums" (2008).
"""

from __future__ import annotations

import math

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import BITCAST
from abstract_api._array.math.float_bits import bits_of
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt


def multiply_add(u: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    """`u * scale + offset` in float32 or float64, where the last bit of each `u` is 0."""
    rounded = u * scale + offset
    scale, offset = xp.stop_gradient(scale), xp.stop_gradient(offset)
    product = u * scale
    (u1, u0), (s1, s0) = _halves(u), _halves(scale)
    product_error = u1 * s1 - product + u1 * s0 + u0 * s1 + u0 * s0
    sum_error = _error_of_sum(product, offset)
    error, lost = sum_error + product_error, _error_of_sum(sum_error, product_error)
    # An inexact error is rounded to odd, so that it cannot pass for a tie in the last sum.
    odd = xp.nextafter(error, xp.copysign(math.inf, lost))
    return rounded + xp.where((lost != 0) & (bits_of(error) & 1 == 0), odd, error)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    high = BITCAST(bits_of(x) & -(1 << (27 if x.dtype is dt.float64 else 12)), dtype=x.dtype)
    return high, x - high


def _error_of_sum(a: Tensor, b: Tensor) -> Tensor:
    total = a + b
    from_b = total - a
    return (a - (total - from_b)) + (b - from_b)
