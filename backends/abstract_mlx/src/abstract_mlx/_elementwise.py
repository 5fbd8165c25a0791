"""The kernels of casts and elementwise ops, corrected where MLX means something else."""

from __future__ import annotations

import math
from typing import Any

import mlx.core as mx
import numpy as np

from abstract_api.backend import Kernel, Signature, dtypes as dt
from abstract_mlx._arrays import FROM_MLX, TO_MLX, from_numpy, scalar
from abstract_mlx._table import KERNELS, in_double, on_host, to_complex

FLOATS, SINGLE, COMPLEX = dt.WIDE_REAL_FLOATING, frozenset([dt.float32]), frozenset([dt.complex64])
REAL = dt.WIDE - dt.COMPLEX

KERNELS.add_from(mx, "where equal")
KERNELS.add_from(mx, "add multiply", dt.WIDE)
KERNELS.add_from(mx, "subtract negative abs maximum minimum less less_equal", REAL)
KERNELS.add_from(mx, "bitwise_and bitwise_or bitwise_xor", REAL)
KERNELS.add_from(mx, "bitwise_invert", dt.INTEGRAL)
KERNELS.add({"bitwise_invert": mx.logical_not}, frozenset([dt.bool]))
KERNELS.add({"floor": lambda x: x, "round": lambda x: x}, dt.INTEGRAL)
KERNELS.add_from(mx, "divide floor round sqrt exp expm1 log log1p log2 log10 erf pow", FLOATS)
KERNELS.add_from(mx, "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh", FLOATS)
KERNELS.add({name: in_double(getattr(mx, name)) for name in ("exp", "erf", "sin", "cos")}, SINGLE)
KERNELS.add({"complex": to_complex}, SINGLE)
KERNELS.add_from(mx, "real imag", COMPLEX)
on_host("divide exp log sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", COMPLEX)
on_host("erfc hypot", frozenset([dt.float64]))
on_host("floor_divide remainder", FLOATS)


def _wrapping(function: Kernel) -> Kernel:
    """In a chain that is fused, g++ may assume that signed integers never overflow."""

    def kernel(*xs: Any) -> Any:
        unsigned = getattr(mx, f"uint{8 * xs[0].itemsize}")
        return function(*(x.astype(unsigned) for x in xs)).astype(xs[0].dtype)

    return kernel


for _name in "add", "subtract", "multiply", "negative":
    KERNELS.add({_name: _wrapping(getattr(mx, _name))}, dt.SIGNED)
KERNELS.add({"abs": lambda x: mx.where(x < 0, _wrapping(mx.negative)(x), x)}, dt.SIGNED)


@KERNELS.specialize("astype")
def _astype(signature: Signature, context: object) -> Kernel:
    source, target = signature.inputs[0].dtype, signature.outputs[0].dtype
    dtype = TO_MLX[target]
    if target in dt.HALF and source not in dt.HALF | SINGLE:
        return lambda x: x.astype(mx.float32).astype(dtype)
    if source in dt.COMPLEX and target is dt.bool:
        return lambda x: (mx.real(x) != 0) | (mx.imag(x) != 0)
    if source not in dt.REAL_FLOATING or target not in dt.INTEGRAL:
        return lambda x: x.astype(dtype)
    low, high = dt.integer_range(target)

    def saturating(x: Any) -> Any:
        x = x.astype(mx.float64)
        is_high, is_low = x >= scalar(high, x), x <= scalar(low, x)
        y = mx.where(is_high | is_low | mx.isnan(x), 0, x).astype(dtype)
        return mx.where(is_high, scalar(high, y), mx.where(is_low, scalar(low, y), y))

    return saturating


@KERNELS.register("hypot", dtypes=SINGLE)
@in_double
def _hypot(a: Any, b: Any) -> Any:
    return mx.where(mx.isinf(a) | mx.isinf(b), math.inf, mx.sqrt(a * a + b * b))


@KERNELS.register("erfc", dtypes=SINGLE)
@in_double
def _erfc(x: Any) -> Any:
    """Where `1 - erf(x)` has lost too many digits, Laplace's continued fraction has enough."""
    tail = fraction = mx.clip(x, 3.5, 30)
    for n in range(12, 0, -1):
        fraction = tail + n / 2 / fraction
    return mx.where(
        x > 3.5, mx.exp(-tail * tail) / fraction / scalar(math.sqrt(math.pi), x), 1 - mx.erf(x)
    )


def _integer_division(a: Any, b: Any) -> tuple[Any, Any]:
    """The processor traps on a division by 0, and on the least integer over -1."""
    is_special = (b == 0) | (b == -1) if FROM_MLX[b.dtype] in dt.SIGNED else b == 0
    divisor = mx.where(is_special, 1, b)
    rest = mx.remainder(a, divisor)
    quotient = mx.floor_divide(a, divisor)
    is_above = _wrapping(lambda a, q, d: a - q * d)(a, quotient, divisor) != rest
    floor = quotient - is_above.astype(a.dtype)
    return mx.where(is_special, _wrapping(mx.multiply)(a, b), floor), rest


KERNELS.add(
    {
        "floor_divide": lambda a, b: _integer_division(a, b)[0],
        "remainder": lambda a, b: _integer_division(a, b)[1],
    },
    dt.INTEGRAL,
)


@KERNELS.register("pow", dtypes=dt.INTEGRAL)
def _integer_power(a: Any, b: Any) -> Any:
    """To a negative power only 1 and -1 give other than 0, and only its parity matters."""
    is_negative = b < 0
    power = _wrapping(mx.power)(a, mx.where(is_negative, b & 1, b))
    return mx.where(is_negative & (a != 1) & (a.astype(mx.int64) != -1), 0, power)


@KERNELS.specialize("bitwise_left_shift", "bitwise_right_shift", dtypes=dt.INTEGRAL)
def _shift(signature: Signature, context: object) -> Kernel:
    """A shift by the width or more is undefined in C."""
    shift, bits = getattr(mx, signature.op.name), signature.dtype.bits
    keeps_sign = signature.dtype in dt.SIGNED and shift is mx.bitwise_right_shift

    def kernel(x: Any, count: Any) -> Any:
        fits = (count >= 0) & (count < bits)
        shifted = (shift if keeps_sign else _wrapping(shift))(x, mx.where(fits, count, bits - 1))
        return shifted if keeps_sign else mx.where(fits, shifted, 0)

    return kernel


@KERNELS.register("full")
def _full(*, shape: tuple[int, ...], fill_value: Any, dtype: dt.DType) -> Any:
    with np.errstate(all="ignore"):
        return mx.broadcast_to(from_numpy(np.array(fill_value, dtype.numpy)), shape)
