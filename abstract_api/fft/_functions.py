"""The functions of `ab.fft`, written with transforms along one axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import checked_axes, checked_axis, checked_count
from abstract_api._array.define.inference import check_dtype
from abstract_api._array.define.op import Op, tensor_of
from abstract_api._array.linalg.fourier import FFT, IFFT, IRFFT, OPPOSITE, RFFT, resized
from abstract_api._array.tensor import Axes, Device, Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import same
from abstract_api._core.dtypes import DType
from abstract_api.errors import ArgumentError, ShapeError

_Ints = Sequence[int] | None
_Norm = Literal["backward", "ortho", "forward"]


def _along_one(op: Op, x: Operand, n: int | None, axis: int, norm: str) -> Tensor:
    x = tensor_of(x)
    axis = checked_axis(op.name, axis, x.ndim)
    if n is None:
        n = 2 * (x.shape[axis] - 1) if op is IRFFT else x.shape[axis]
    else:
        n = checked_count(op.name, "n", n)
        x = resized(x, n // 2 + 1 if op is IRFFT else n, axis)
    return op(x, n=n, axis=axis, norm=norm)


def _along_several(last: Op, x: Operand, s: _Ints, axes: _Ints, norm: str) -> Tensor:
    """`last` transforms the last of the axes, and its complex counterpart the others."""
    x, name = tensor_of(x), f"{last.name}n"
    if axes is None and s is not None:
        axes = range(-len(s), 0)
    axes = checked_axes(name, axes, x.ndim)
    if s is not None and len(s) != len(axes):
        raise ShapeError(f"{name}: {len(s)} sizes do not fit {len(axes)} axes")
    if not axes:
        if last in (RFFT, IRFFT):
            raise ShapeError(f"{name}: needs at least one axis")
        return xp.astype(x, xp.result_type(x, dt.complex64))
    sizes = (
        [x.shape[a] if same(n, -1) else n for n, a in zip(s, axes, strict=True)]
        if s
        else [None] * len(axes)
    )
    ops = [FFT if last in (FFT, RFFT) else IFFT] * (len(axes) - 1) + [last]
    steps = list(zip(ops, sizes, axes, strict=True))
    for op, n, axis in steps if last is IRFFT else steps[::-1]:
        x = _along_one(op, x, n, axis, norm)
    return x


def fft(x: Operand, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    """The transform along one axis."""
    return _along_one(FFT, x, n, axis, norm)


def ifft(
    x: Operand, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward"
) -> Tensor:
    """The inverse of `fft`."""
    return _along_one(IFFT, x, n, axis, norm)


def rfft(
    x: Operand, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward"
) -> Tensor:
    """The transform of a real signal, at the frequencies that are not negative."""
    return _along_one(RFFT, x, n, axis, norm)


def irfft(
    x: Operand, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward"
) -> Tensor:
    """The inverse of `rfft`. By default the signal is taken to be of even length."""
    return _along_one(IRFFT, x, n, axis, norm)


def hfft(
    x: Operand, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward"
) -> Tensor:
    """The real transform of a Hermitian signal, given by its first half."""
    return _along_one(IRFFT, xp.conj(x), n, axis, OPPOSITE.get(norm, norm))


def ihfft(
    x: Operand, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward"
) -> Tensor:
    """The inverse of `hfft`."""
    return xp.conj(_along_one(RFFT, x, n, axis, OPPOSITE.get(norm, norm)))


def fftn(x: Operand, /, *, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward") -> Tensor:
    """The transform along several axes, or all."""
    return _along_several(FFT, x, s, axes, norm)


def ifftn(
    x: Operand, /, *, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward"
) -> Tensor:
    """The inverse of `fftn`."""
    return _along_several(IFFT, x, s, axes, norm)


def rfftn(
    x: Operand, /, *, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward"
) -> Tensor:
    """The transform of a real signal, halved along the last of the axes."""
    return _along_several(RFFT, x, s, axes, norm)


def irfftn(
    x: Operand, /, *, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward"
) -> Tensor:
    """The inverse of `rfftn`."""
    return _along_several(IRFFT, x, s, axes, norm)


def _frequencies(name: str, cycles: Tensor, n: int, d: float, dtype: DType | None) -> Tensor:
    natural = xp.result_type(dt.float32, xp.result_type(d, 1.0))
    dtype = check_dtype(natural if dtype is None else dt.as_dtype(dtype), dt.REAL_FLOATING)
    if same(n, 0):
        raise ArgumentError(f"{name}: needs at least one point")
    return xp.astype(
        xp.astype(cycles, xp.result_type(dtype, dt.float32)) / n / d, dtype, copy=False
    )


def fftfreq(
    n: int, /, *, d: float = 1.0, dtype: DType | None = None, device: Device = None
) -> Tensor:
    """The frequencies of `fft` for `n` samples that are `d` apart."""
    k = xp.arange(checked_count("fftfreq", "n", n), device=device)
    return _frequencies("fftfreq", xp.where(2 * k < n, k, k - n), n, d, dtype)


def rfftfreq(
    n: int, /, *, d: float = 1.0, dtype: DType | None = None, device: Device = None
) -> Tensor:
    """The frequencies of `rfft` for `n` samples that are `d` apart."""
    k = xp.arange(checked_count("rfftfreq", "n", n) // 2 + 1, device=device)
    return _frequencies("rfftfreq", k, n, d, dtype)


def _shift(name: str, x: Operand, axes: Axes, sign: int) -> Tensor:
    x = tensor_of(x)
    axes = checked_axes(name, axes, x.ndim)
    return xp.roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axis=axes)


def fftshift(x: Operand, /, *, axes: Axes = None) -> Tensor:
    """Move the zero frequency to the centre."""
    return _shift("fftshift", x, axes, 1)


def ifftshift(x: Operand, /, *, axes: Axes = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shift("ifftshift", x, axes, -1)
