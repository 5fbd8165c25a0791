"""What the special functions are computed with.

Each is written as formulas for several ranges, of which `where` takes one. A formula gets a
harmless argument outside its range, since its NaN or infinity there would reach the gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.op import floats_of
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api.errors import DTypeError

_T = TypeVar("_T")


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """By Horner's rule. The constant term comes first."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def by_precision(x: Tensor, single: _T, double: _T) -> _T:
    """How many terms, or the like, the dtype of `x` calls for."""
    return double if x.dtype is dt.float64 else single


def in_wide_floats(name: str, f: Callable[..., Tensor], *operands: Operand) -> Tensor:
    """`f` of the operands as real floats of one dtype. 16-bit floats go by way of float32."""
    xs = floats_of(*operands)
    if xs[0].dtype in dt.COMPLEX:
        raise DTypeError(f"special.{name}: takes real numbers, not {xs[0].dtype}")
    return xp.astype(f(*map(widened, xs)), xs[0].dtype, copy=False)
