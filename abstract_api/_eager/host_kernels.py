"""The elementwise primitives on host arrays: NumPy's functions, corrected where they differ."""

from __future__ import annotations

from typing import Any

import numpy as np

from abstract_api._core import dtypes as dt
from abstract_api._core.host import HostArray as Array
from abstract_api._core.op_record import Signature
from abstract_api._dispatch.immediate import Kernel
from abstract_api._eager.kernel_table import KernelTable

_CORRECTED = KernelTable()
# NumPy is inaccurate or departs from the standard in these, and the core's parts are not.
_REAL_ONLY = frozenset(["expm1", "log1p", "log2", "log10", "pow"])


def host_kernel(signature: Signature) -> Kernel | None:
    """An elementwise primitive as a function of NumPy arrays, with the library's meaning.

    It is None for any other op, for `astype`, and wherever the library needs no kernel and NumPy
    has no good one, as for 16-bit floats. Call it with NumPy's warnings turned off.
    """
    op, dtype = signature.op, signature.dtype
    if not op.elementwise or op.decomposition or op.plugin or op.attrs or dtype in dt.HALF:
        return None
    if dtype in dt.COMPLEX and op.name in _REAL_ONLY:
        return None
    return _CORRECTED.find(signature, None) or getattr(np, op.name)


_CORRECTED.add({"round": np.rint})
_CORRECTED.add({"floor": np.positive, "round": np.positive}, dt.INTEGRAL)


@_CORRECTED.specialize("erf", "erfc")
def _special_function(signature: Signature, context: object) -> Kernel:
    import scipy.special

    return getattr(scipy.special, signature.op.name)  # type: ignore[no-any-return]


@_CORRECTED.register("erfc", dtypes=frozenset([dt.float64]))
def _double_erfc(x: Array) -> Any:
    from scipy.special import erfc, erfcx

    # SciPy rounds x * x before it takes the exponential. The square of `head` is exact.
    tail = np.clip(x, 1, 30)
    head = np.floor(tail * 2**20) / 2**20
    precise = erfcx(tail) * np.exp((head - tail) * (head + tail)) * np.exp(-head * head)
    return np.where(x > 1, precise, erfc(x))


@_CORRECTED.register("floor_divide", dtypes=dt.REAL_FLOATING)
def _floor_divide(a: Array, b: Array) -> Array:
    # At infinities NumPy follows Python, and the standard follows true division.
    return np.where(np.isinf(a) | np.isinf(b), a / b, np.floor_divide(a, b))


@_CORRECTED.register("pow", dtypes=dt.REAL_FLOATING)
def _float_power(a: Array, b: Array) -> Any:
    result = np.power(a, b)
    half = b == 0.5
    if not half.any():
        return result
    # NumPy may take a square root for this, which differs at -inf and -0.0.
    return np.where(half & ((a == -np.inf) | (a == 0)), np.abs(a), result)


@_CORRECTED.register("pow", dtypes=dt.SIGNED)
def _integer_power(a: Array, b: Array) -> Array:
    # NumPy refuses negative exponents. Only their parity matters, and only for bases of 1 and -1.
    negative = b < 0
    return np.where(negative & (a != 1) & (a != -1), 0, np.power(a, np.where(negative, b & 1, b)))


@_CORRECTED.register("complex")
def _complex(real: Array, imag: Array) -> Array:
    result = np.empty(np.broadcast(real, imag).shape, np.result_type(real, np.complex64))
    result.real, result.imag = real, imag  # real + 1j * imag would turn inf into NaN.
    return result


@_CORRECTED.register("tanh", dtypes=dt.COMPLEX)
def _complex_tanh(z: Array) -> Any:
    # At infinity, the sign of the imaginary zero is that of `z` in the standard, but not in C.
    w = np.tanh(z)
    return _complex(w.real, np.where(np.isinf(z.real), np.copysign(w.imag, z.imag), w.imag))
