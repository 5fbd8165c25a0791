"""The matrices that a function is given."""

from __future__ import annotations

import math

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import check_matrices
from abstract_api._array.define.op import tensor_of
from abstract_api._array.linalg.factorizations import adjoint
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.default_float import as_floating
from abstract_api._core.dims import larger
from abstract_api._core.promotion import promote


class Matrices:
    """A stack of matrices, with those that are not finite set aside: LAPACK may hang on them."""

    def __init__(self, name: str, x: Operand, square: bool = True) -> None:
        x = tensor_of(x)
        check_matrices(name, x, square=square)
        self._half = x.dtype if x.dtype in dt.HALF else None
        x = xp.astype(x, promote(as_floating(x.dtype), dt.float32), copy=False)
        self._finite = xp.all(xp.isfinite(x), axis=(-2, -1), keepdims=True)
        self.x = xp.where(self._finite, x, 0)
        # Made from `x`, so that the gradient is NaN where the result is.
        factor = xp.where(self._finite, xp.zeros((), dtype=x.dtype, device=x.device), math.nan)
        self._nan = xp.sum(x * factor, axis=(-2, -1), keepdims=True)

    @property
    def hermitian(self) -> Tensor:
        return self.x / 2 + adjoint(self.x) / 2

    def tolerance(self, rtol: Operand | None) -> Tensor:
        """`rtol`, or by default what rounding to the given dtype could account for."""
        dtype, device = dt.real_dtype(self.x.dtype), self.x.device
        if rtol is None:
            size = xp.asarray(larger(*self.x.shape[-2:]), dtype=dtype, device=device)
            return size * xp.finfo(self._half or dtype).eps
        return xp.asarray(rtol, dtype=dtype, device=None if isinstance(rtol, Tensor) else device)

    def finish(self, result: Tensor, own_axes: int = 2) -> Tensor:
        """`result`, with NaN for the matrices that were set aside."""
        key = (..., *[0] * (2 - own_axes))
        nan = self._nan if result.dtype in dt.COMPLEX else xp.real(self._nan)
        result = xp.where(self._finite[key], result, nan[key])
        narrows = self._half is not None and result.dtype not in dt.COMPLEX
        return xp.astype(result, self._half) if self._half and narrows else result
