"""The pseudo-inverse, whose derivative holds also where singular values repeat."""

from __future__ import annotations

from collections.abc import Sequence

from abstract_api._array import namespace as xp
from abstract_api._array.define.elementwise import sum_to
from abstract_api._array.define.inference import check_dtype
from abstract_api._array.define.op import define
from abstract_api._array.define.rules import ForwardStep, broadcasting
from abstract_api._array.linalg.factorizations import adjoint, matrix_sizes
from abstract_api._array.linalg.spectral import SVD, hermitian_and_skew
from abstract_api._array.linalg.spectral_gaps import magnitude, rounding
from abstract_api._array.reduce.statistics import finite_peak
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import DType
from abstract_api._core.promotion import floating_dtype
from abstract_api._core.shapes import Shape, broadcast
from abstract_api._core.specs import TensorSpec


def _pinv_dtype(x: DType, rtol: DType) -> tuple[Sequence[DType], DType]:
    operand = floating_dtype(x)
    check_dtype(rtol, dt.REAL)
    return [operand, dt.real_dtype(operand)], operand


def _pinv_shape(x: TensorSpec, rtol: TensorSpec) -> Shape:
    batch, m, n = matrix_sizes(x, False)
    return (*broadcast(batch, rtol.shape), n, m)


def _kept(s: Tensor, rtol: Tensor) -> Tensor:
    """A row that says which singular values count."""
    return ((s > rtol[..., None] * finite_peak(s, -1)) & (s > 0))[..., None, :]


def _pinv(x: Tensor, rtol: Tensor) -> Tensor:
    u, s, vh = SVD.outputs(x, full=False)
    kept = _kept(s, rtol)
    return xp.where(kept, adjoint(vh) / xp.where(kept, s[..., None, :], 1), 0) @ adjoint(u)


def _through_dropped_values(x: Tensor, rtol: Tensor, p: Tensor, g: Tensor) -> Tensor:
    """What the gradient gains if `rtol` has dropped singular values that are not zero."""
    drops = magnitude(x - x @ p @ x) > rounding(x) * x.shape[-1]
    # The others stay clear of the SVD's derivative, which is NaN where values repeat.
    u, s, vh = SVD.outputs(xp.where(drops, x, xp.stop_gradient(x)), full=False)
    kept, row = _kept(s, rtol), s[..., None, :]
    across = kept != kept.mT
    large = xp.where(across, xp.maximum(row, row.mT), 1)
    ratio = xp.where(across, xp.minimum(row, row.mT), 0) / large
    hermitian, skew = hermitian_and_skew(vh @ g @ u)
    middle = (hermitian / (1 - ratio) + skew / (1 + ratio)) * ratio / large / large
    return xp.where(drops, u @ middle @ vh, 0)


def _pinv_vjp(step: ForwardStep, g: Tensor) -> list[Tensor | None]:
    (x, rtol), (p,) = step.inputs, step.outputs
    left, right = adjoint(g) @ p @ adjoint(p), adjoint(p) @ p @ adjoint(g)
    total = left - x @ p @ left + right - right @ p @ x - adjoint(p) @ g @ adjoint(p)
    return [sum_to(total + _through_dropped_values(x, rtol, p, g), x), None]


PINV = define(
    "pinv",
    "x rtol",
    dtype=_pinv_dtype,
    shape=_pinv_shape,
    vjp=_pinv_vjp,
    batch=broadcasting(2, 0),
    holomorphic=False,
    decomposition=_pinv,
)
