"""The parts of complex numbers.

The gradient of a real loss by `z = a + ib` is `dL/da + i dL/db`, so `z - rate * gradient` descends.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from abstract_api._array import namespace as xp
from abstract_api._array.define.elementwise import elementwise, unary
from abstract_api._array.define.inference import check_dtype
from abstract_api._array.define.op import Op, apply1, apply2, fresh, tensor_of
from abstract_api._array.define.rules import linear
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import DType
from abstract_api._core.promotion import promote

__all__ = ["conj", "imag", "real"]


def _complex_dtype(a: DType, b: DType) -> tuple[Sequence[DType], DType]:
    part = check_dtype(promote(a, b, dt.float32), dt.REAL_FLOATING)
    return (part, part), promote(part, dt.complex64)


# A backend that declares a complex dtype needs kernels for this, `real` and `imag`.
COMPLEX = elementwise(
    "complex",
    "real imag",
    _complex_dtype,
    lambda g, y, a, b: real(g),
    lambda g, y, a, b: imag(g),
    jvp=linear,
    holomorphic=False,
    capability="complex",
)


def from_parts(re: Operand, im: Operand) -> Tensor:
    """`re + 1j * im`, exactly, whatever infinities and zeros there are."""
    return apply2(COMPLEX, re, im)


def _part(name: str, derivative: Callable[..., Tensor]) -> Op:
    def dtype(x: DType) -> tuple[Sequence[DType], DType]:
        return [check_dtype(x, dt.COMPLEX)], dt.real_dtype(x)

    return elementwise(
        name,
        "x",
        dtype,
        derivative,
        jvp=linear,
        may_alias=True,
        holomorphic=False,
        capability="complex",
    )


REAL = _part("real", lambda g, y, x: from_parts(g, 0))


def real(x: Operand, /) -> Tensor:
    """The real part."""
    x = tensor_of(x)
    return apply1(REAL, x) if x.dtype in dt.COMPLEX else fresh(x)


IMAG = _part("imag", lambda g, y, x: from_parts(0, g))


def imag(x: Operand, /) -> Tensor:
    """The imaginary part, which for a real tensor is zero."""
    x = tensor_of(x)
    return apply1(IMAG, x) if x.dtype in dt.COMPLEX else xp.zeros_like(x)


CONJ = unary(
    "conj",
    dt.COMPLEX,
    lambda g, y, x: conj(g),
    holomorphic=False,
    decomposition=lambda z: from_parts(real(z), -imag(z)),
)


def conj(x: Operand, /) -> Tensor:
    """The complex conjugate."""
    x = tensor_of(x)
    return apply1(CONJ, x) if x.dtype in dt.COMPLEX else fresh(x)


def on_each_part(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The complex function that applies `f` to the real parts, and to the imaginary parts."""
    return lambda *zs: from_parts(f(*map(real, zs)), f(*map(imag, zs)))


def squared_modulus(x: Tensor) -> Tensor:
    """`abs(x) ** 2`, smooth at zero."""
    return xp.square(real(x)) + xp.square(imag(x)) if x.dtype in dt.COMPLEX else xp.square(x)
