"""Kernels for uint16, uint32 and uint64, made from torch's signed ones on the same bits."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abstract_api.backend import Kernel, Signature, TensorSpec, dtypes as dt
from abstract_torch._device import TorchDevice
from abstract_torch._dtypes import TO_TORCH, WIDE_UNSIGNED
from abstract_torch._kernels.basic import KERNELS

# In two's complement these do not care about the sign.
_SAME_BITS = """add subtract multiply negative square equal not_equal where matmul full
    bitwise_and bitwise_or bitwise_xor bitwise_invert bitwise_left_shift
    sum prod cumulative_sum cumulative_prod concat slice update_slice gather scatter scatter_add"""

# Flipping the top bit maps the unsigned order onto the signed one.
_SAME_ORDER = """less less_equal greater greater_equal maximum minimum max min argmax argmin
    argsort searchsorted scatter_max"""

KERNELS.add(dict.fromkeys(["abs", "floor", "round"], torch.clone), WIDE_UNSIGNED)


@KERNELS.specialize(*_SAME_BITS.split(), *_SAME_ORDER.split(), dtypes=WIDE_UNSIGNED)
def _as_signed(signature: Signature, context: TorchDevice) -> Kernel | None:
    op, dtype = signature.op, signature.dtype
    signed = dt.integer_dtype(dtype.bits, signed=True)
    attrs = dict(signature.attrs)
    if "dtype" in attrs:
        attrs["dtype"] = signed
    if op.name == "full":
        value = signature.params["fill_value"]
        attrs["fill_value"] = value - (value >> (dtype.bits - 1) << dtype.bits)
    specs = tuple(TensorSpec(s.shape, signed) if s.dtype is dtype else s for s in signature.inputs)
    kernel = context.kernel(op.resolve(specs, op.bind(attrs)))
    if kernel is None:
        return None
    native, carrier = TO_TORCH[dtype], TO_TORCH[signed]
    top = dt.integer_range(signed)[0] if op.name in _SAME_ORDER.split() else 0
    returns_unsigned = signature.outputs[0].dtype is dtype

    def flip(x: Tensor) -> Tensor:
        return x ^ top if top else x

    def run(*xs: Tensor) -> Any:
        result = kernel(*(flip(x.view(carrier)) if x.dtype is native else x for x in xs))
        return flip(result).view(native) if returns_unsigned else result

    return run


# The rest work on int64: narrower values fit in it, and uint64 is its bit pattern.

_TOP = -(2**63)


def _shift_right(a: Tensor, count: Tensor) -> Tensor:
    halved = (a >> 1) & ~_TOP
    return torch.where(count == 0, a, halved >> torch.where(count < 0, 63, count - 1).clamp(0, 63))


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    # Halving `a` clears its top bit. The doubled quotient is then short by at most one.
    estimate = (((a >> 1) & ~_TOP) // b.masked_fill(b <= 0, 1) << 1).masked_fill(b < 0, 0)
    quotient = estimate + (((a - estimate * b) ^ _TOP) >= (b ^ _TOP))
    return quotient.masked_fill(b == 0, 0)


def _power(a: Tensor, b: Tensor) -> Tensor:
    # Modulo 2**64, odd bases repeat every 2**62 steps, and even ones are 0 from the 64th on.
    return torch.pow(a, torch.where(b < 0, (b & ~_TOP) | 2**62, b))


_ON_INT64: dict[str, Kernel] = {
    "bitwise_right_shift": _shift_right,
    "floor_divide": _floor_divide,
    "remainder": lambda a, b: (a - _floor_divide(a, b) * b).masked_fill(b == 0, 0),
    "pow": _power,
}


@KERNELS.specialize(*_ON_INT64, dtypes=WIDE_UNSIGNED)
def _as_int64(signature: Signature, context: TorchDevice) -> Kernel:
    kernel, native = _ON_INT64[signature.op.name], TO_TORCH[signature.dtype]
    return lambda a, b: kernel(a.to(torch.int64), b.to(torch.int64)).to(native)
