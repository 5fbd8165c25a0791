"""The ops of the `fft` capability: transforms along one axis, and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.define.inference import check_dtype
from abstract_api._array.define.op import Op, define
from abstract_api._array.define.rules import linear, next_axis, per_input
from abstract_api._array.shape.manipulation import along
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import INT, SIZE, STRING
from abstract_api._core.dims import Size, bounds, same, smaller
from abstract_api._core.dtypes import DType
from abstract_api._core.promotion import promote
from abstract_api._core.shapes import Shape, normalize_axis, unify, with_size
from abstract_api._core.specs import TensorSpec
from abstract_api.errors import ArgumentError, ShapeError

OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
"""For each `norm`, the one that scales the opposite transform alike."""


def resized(x: Tensor, size: Size, axis: int) -> Tensor:
    """`x` cut or padded with zeros to `size` along an axis, which is counted from the front."""
    if same(x.shape[axis], size):
        return x
    key = along(axis, slice(smaller(size, x.shape[axis])))
    shape = with_size(x.shape, axis, size)
    return xp.zeros(shape, dtype=x.dtype, device=x.device).at[key].set(x[key])


def _half(n: Size) -> Size:
    return n // 2 + 1


def _transform(
    name: str, vjp: Callable[..., Tensor], real_in: bool = False, real_out: bool = False
) -> Op:
    """`n` is the number of points. A real signal has only the first half of its spectrum stored."""

    def dtype(x: DType, **_: Any) -> tuple[Sequence[DType], DType]:
        spectrum = promote(check_dtype(x, dt.ORDERED) if real_in else x, dt.complex64)
        signal = dt.real_dtype(spectrum)
        return [signal if real_in else spectrum], signal if real_out else spectrum

    def normalize(x: TensorSpec, *, n: Size, axis: int, norm: str) -> dict[str, Any]:
        axis = normalize_axis(axis, len(x.shape))
        if norm not in OPPOSITE:
            raise ArgumentError(f'`norm` must be "backward", "ortho" or "forward", not {norm!r}')
        if bounds(n)[1] < 1 or unify(x.shape[axis], _half(n) if real_out else n) is None:
            raise ShapeError(f"cannot transform axis {axis} of {x} at {n} points")
        return {"n": n, "axis": axis, "norm": norm}

    def shape(x: TensorSpec, *, n: Size, axis: int, norm: str) -> Shape:
        return with_size(x.shape, axis, _half(n) if real_in else n)

    return define(
        name,
        "x",
        attrs={"n": SIZE, "axis": INT.optional(-1), "norm": STRING.optional("backward")},
        dtype=dtype,
        normalize=normalize,
        shape=shape,
        vjp=per_input(lambda g, y, x, n, axis, norm: vjp(g, n=n, axis=axis, norm=OPPOSITE[norm])),
        jvp=linear,
        batch=next_axis,
        holomorphic=False,
        capability="fft",
        widens=False,
    )


def _rfft_vjp(g: Tensor, *, n: Size, axis: int, norm: str) -> Tensor:
    return xp.real(IFFT(resized(g, n, axis), n=n, axis=axis, norm=norm))


def _irfft_vjp(g: Tensor, *, n: Size, axis: int, norm: str) -> Tensor:
    # Each frequency stands for its mirror image too, unless it is its own.
    k = xp.arange(_half(n), device=g.device)[(..., *[None] * (g.ndim - axis - 1))]
    return RFFT(g, n=n, axis=axis, norm=norm) * xp.where((k == 0) | (2 * k == n), 1, 2)


FFT: Op = _transform("fft", lambda g, **params: IFFT(g, **params))
IFFT: Op = _transform("ifft", lambda g, **params: FFT(g, **params))
RFFT: Op = _transform("rfft", _rfft_vjp, real_in=True)
IRFFT: Op = _transform("irfft", _irfft_vjp, real_out=True)
