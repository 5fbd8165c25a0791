"""Equality within a tolerance."""

from __future__ import annotations

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.op import as_tensors, common_dtype, floats_of
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt


def isclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself."""
    given = as_tensors((a, b))
    x, y = map(widened, floats_of(*given))
    distance = abs(x - y)
    if (dtype := common_dtype(given)) in dt.INTEGRAL:
        # As floats, large integers would lose the digits in which they differ.
        gap = xp.maximum(*given) - xp.minimum(*given)
        distance = xp.astype(xp.astype(gap, dt.integer_dtype(dtype.bits, signed=False)), x.dtype)
        return distance <= atol + rtol * abs(y)
    close = (x == y) | ((distance <= atol + rtol * abs(y)) & xp.isfinite(x) & xp.isfinite(y))
    return close | (xp.isnan(x) & xp.isnan(y)) if equal_nan else close


def allclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `isclose` holds for every element, as a 0-d tensor."""
    return xp.all(isclose(a, b, rtol, atol, equal_nan))
