"""The torch kernels for elementwise ops, creation, conversion and shapes."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor

from abstract_api.backend import Kernel, KernelTable, Signature, dtypes as dt, product_piece
from abstract_torch._device import TorchDevice
from abstract_torch._dtypes import TO_TORCH, WIDE_UNSIGNED
from abstract_torch._settings import SUMS_IN_FLOAT32
from abstract_torch._tracing import is_being_traced

KERNELS = KernelTable()
INTO = KernelTable()
"""Kernels that take `out`, where the plain one does not."""
NATIVE = dt.ALL_DTYPES - WIDE_UNSIGNED
"""The dtypes that torch has kernels for."""
_INTEGERS = dt.INTEGRAL & NATIVE


# Elementwise

KERNELS.add_from(
    torch,
    "where maximum minimum floor ceil trunc "
    "exp log sqrt hypot "
    "sin cos tan asin acos atan atan2 tanh asinh acosh atanh "
    "isnan isinf isfinite bitwise_and bitwise_or bitwise_xor "
    "logical_and logical_or logical_xor logical_not",
    NATIVE,
)
KERNELS.add(
    {
        "multiply": torch.mul,
        "divide": torch.div,
        "bitwise_invert": torch.bitwise_not,
        "equal": torch.eq,
        "not_equal": torch.ne,
        "less": torch.lt,
        "less_equal": torch.le,
        "greater": torch.gt,
        "greater_equal": torch.ge,
    },
    NATIVE,
)
# On complex numbers torch mishandles infinities, zeros or small values in these; the core does not.
KERNELS.add_from(
    torch, "add abs square reciprocal round expm1 log1p log2 log10", NATIVE - dt.COMPLEX
)
KERNELS.add({"subtract": torch.sub, "negative": torch.neg}, NATIVE - dt.COMPLEX)
KERNELS.add_from(torch, "pow erf erfc copysign nextafter signbit", NATIVE - dt.HALF - dt.COMPLEX)
KERNELS.add_from(torch, "sinh cosh", dt.COMPLEX)
KERNELS.add_from(torch, "complex real imag")
KERNELS.add({"conj": torch.conj_physical})


@INTO.specialize("where", dtypes=dt.WIDE_REAL_FLOATING)
def _select_bits(signature: Signature, context: TorchDevice) -> Kernel | None:
    shape = signature.outputs[0].shape
    is_full = any(spec.shape == shape for spec in signature.inputs[1:])
    if not context.on_host or not is_full or math.prod(shape) < 16384:
        return None
    bits = TO_TORCH[dt.integer_dtype(signature.dtype.bits, signed=True)]

    def kernel(condition: Tensor, a: Tensor, b: Tensor, out: Tensor) -> Tensor:
        # torch.where branches for each element, which takes up to four times as long.
        flips = (a.view(bits) ^ b.view(bits)).mul_(condition)
        torch.bitwise_xor(flips, b.view(bits), out=out.view(bits))
        return out

    return kernel


@INTO.specialize("clip", dtypes=dt.WIDE_REAL_FLOATING)
@KERNELS.specialize("clip", dtypes=dt.WIDE_REAL_FLOATING)
def _clip(signature: Signature, context: TorchDevice) -> Kernel | None:
    # CUDA's kernel may change the sign of a zero.
    if not context.on_host or any(limit.shape for limit in signature.inputs[1:]):
        return None

    def kernel(x: Tensor, low: Tensor, high: Tensor, out: Tensor | None = None) -> Tensor:
        if type(x) is type(low) is type(high) is Tensor:  # A trace's fake tensors have no values.
            return torch.clamp(x, low.item(), high.item(), out=out)
        clamped = torch.clamp(x, low, high)  # Compiled, it may change the sign of a zero.
        return torch.where(clamped == x, x, clamped, out=out)

    return kernel


@KERNELS.register("floor_divide", dtypes=dt.WIDE_REAL_FLOATING)
def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    # At infinities torch follows Python, and the standard follows true division.
    return torch.where(a.isinf() | b.isinf(), a / b, torch.floor_divide(a, b))


@KERNELS.register("remainder", dtypes=dt.WIDE_REAL_FLOATING)
def _remainder(a: Tensor, b: Tensor) -> Tensor:
    # torch gives NaN where `a / b` overflows, so `a` is first reduced by large multiples of `b`.
    wide_a, wide_b = a.double(), b.double()
    if a.dtype is torch.float64:
        wide_a = wide_a.fmod(wide_b * 2.0**700 * 2.0**700).fmod(wide_b * 2.0**700)
    # It also gives a zero the sign of `a`.
    return torch.copysign(torch.remainder(wide_a, wide_b), wide_b).to(a.dtype)


@KERNELS.specialize("sinh", "cosh", dtypes=dt.WIDE_REAL_FLOATING)
def _hyperbolic(signature: Signature, context: TorchDevice) -> Kernel:
    plain, odd = getattr(torch, signature.op.name), signature.op.name == "sinh"

    def kernel(x: Tensor) -> Tensor:
        # torch overflows where exp does, which is a little too soon.
        root = torch.exp(x.abs() / 2)
        large = root / 2 * root
        return torch.where(x.abs() > 80, large.copysign(x) if odd else large, plain(x))

    return kernel


@KERNELS.register("tanh", dtypes=dt.COMPLEX)
def _complex_tanh(z: Tensor) -> Tensor:
    # At infinity, the sign of the imaginary zero is that of `z` in the standard, but not in C.
    w = torch.tanh(z)
    return torch.complex(w.real, torch.where(z.real.isinf(), w.imag.copysign(z.imag), w.imag))


@KERNELS.register("acos", dtypes=dt.COMPLEX)
def _complex_acos(z: Tensor) -> Tensor:
    # torch subtracts asin from pi / 2, which cancels near 1 and loses the sign of a zero.
    w = torch.acosh(z)
    return torch.complex(w.imag.abs(), w.real.copysign(-z.imag))


@KERNELS.register("floor_divide", dtypes=_INTEGERS)
def _integer_floor_divide(a: Tensor, b: Tensor) -> Tensor:
    special = _traps(b)
    return torch.where(special, a * b, torch.floor_divide(a, b.masked_fill(special, 1)))


@KERNELS.register("remainder", dtypes=_INTEGERS)
def _integer_remainder(a: Tensor, b: Tensor) -> Tensor:
    return torch.remainder(a, b.masked_fill(_traps(b), 1))


def _traps(divisor: Tensor) -> Tensor:
    """Where the processor may trap: at 0, and at -1 under the least integer."""
    return (divisor == 0) | (divisor == -1) if divisor.is_signed() else divisor == 0


# Creation and conversion


@KERNELS.specialize("full", dtypes=NATIVE)
def _full(signature: Signature, context: TorchDevice) -> Kernel:
    shape, value = signature.params["shape"], signature.params["fill_value"]
    dtype = TO_TORCH[signature.dtype]
    return functools.partial(torch.full, shape, value, dtype=dtype, device=context.torch_device)


@KERNELS.specialize("iota")
def _iota(signature: Signature, context: TorchDevice) -> Kernel:
    size = signature.params["size"]
    return functools.partial(torch.arange, size, dtype=torch.int64, device=context.torch_device)


@KERNELS.specialize("astype")
def _astype(signature: Signature, context: TorchDevice) -> Kernel:
    source, target = signature.dtype, signature.outputs[0].dtype
    native = TO_TORCH[target]
    if source not in dt.REAL_FLOATING or target not in dt.INTEGRAL:
        return lambda x: x.to(native)
    low, high = dt.integer_range(target)
    # Selecting works on the signed dtype of the same width, where the greatest value is -1.
    carrier = dt.integer_dtype(target.bits, signed=True) if target in WIDE_UNSIGNED else target
    greatest = high if carrier is target else -1

    def saturate(x: Tensor) -> Tensor:
        x = x.float() if source in dt.HALF else x
        above, below = x >= float(high + 1), x <= float(low)
        result = x.masked_fill(above | below | x.isnan(), 0).to(native).view(TO_TORCH[carrier])
        return result.masked_fill(above, greatest).masked_fill(below, low).view(native)

    return saturate


@INTO.specialize("astype", "copy")
def _assignment(signature: Signature, context: TorchDevice) -> Kernel | None:
    if signature.dtype in dt.REAL_FLOATING and signature.outputs[0].dtype in dt.INTEGRAL:
        return None
    return lambda x, out: out.copy_(x)


KERNELS.add(
    {
        "bitcast": lambda x, dtype: x.view(TO_TORCH[dtype]),
        "copy": torch.clone,
        "positive": torch.clone,
        "stop_gradient": lambda x: x,
        "broadcast_to": lambda x, shape: x.expand(shape),
    }
)
KERNELS.specialize("reshape")(
    # Sizes given one by one are parsed faster than a tuple.
    lambda signature, _: operator.methodcaller("reshape", *(signature.params["shape"] or [()]))
)


@KERNELS.specialize("permute_dims")
def _permute(signature: Signature, context: TorchDevice) -> Kernel:
    axes = tuple(signature.params["axes"])
    return Tensor.t if axes == (1, 0) else operator.methodcaller("permute", *(axes or [()]))


KERNELS.add({"concat": lambda *xs, axis: torch.cat(xs, axis)}, NATIVE)


# Products and order


@KERNELS.specialize("matmul", dtypes=NATIVE)
def _matmul(signature: Signature, context: TorchDevice) -> Kernel | None:
    a, shape = signature.inputs[0], signature.outputs[0].shape
    if a.dtype in dt.INTEGRAL and not context.on_host:
        # CUDA has no integer product. Small blocks bound the memory of this one.
        return lambda a, b: _by_broadcasting(a, b).reshape(shape)
    if a.dtype in dt.HALF and not context.on_host:
        return SUMS_IN_FLOAT32.around(torch.matmul)
    if piece := product_piece(signature):
        return None if a.dtype in dt.HALF else lambda a, b: _in_pieces(piece, a, b).reshape(shape)
    if context.on_host and is_row_by_large_matrix(signature):
        return lambda a, b: _by_column_blocks(a.reshape(1, -1), b).view(shape)
    return torch.mm if len(a.shape) == len(signature.inputs[1].shape) == 2 else torch.matmul


def is_row_by_large_matrix(product: Signature) -> bool:
    """Whether a product is bound by reading its second operand, as in decoding a token."""
    a, b = (spec.shape for spec in product.inputs)
    is_large = len(b) == 2 and math.prod(b) >= 1 << 20
    return is_large and math.prod(a[:-1]) == 1 and product.dtype in dt.WIDE_REAL_FLOATING


def _by_column_blocks(row: Tensor, matrix: Tensor) -> Tensor:
    # On some processors MKL gives this to one thread. It shares a batch among them all.
    count, columns = torch.get_num_threads(), matrix.shape[1]
    width = columns // count
    if count == 1 or width < 64:
        return torch.mm(row, matrix)
    blocks = torch.unflatten(matrix[:, : count * width], 1, (count, width)).transpose(0, 1)
    result = torch.bmm(row.expand(count, -1, -1), blocks).view(1, -1)
    if count * width == columns:
        return result
    return torch.cat([result, torch.mm(row, matrix[:, count * width :])], 1)


def _by_broadcasting(a: Tensor, b: Tensor) -> Any:
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    blocks = zip(torch.split(a, 16, -1), torch.split(b, 16, -2), strict=True)
    products = ((x[..., None] * y[..., None, :, :]).sum(-2, dtype=a.dtype) for x, y in blocks)
    return functools.reduce(torch.add, products)


def _in_pieces(piece: int, a: Tensor, b: Tensor) -> Tensor:
    """The elements of `a @ b`, as the sum of a stack of shorter products."""
    b = b[:, None] if b.ndim == 1 else b
    a = a.reshape(-1, a.shape[-1]) if a.ndim == 1 or b.ndim == 2 else a
    end = a.shape[-1] // piece * piece
    left = torch.unflatten(a[..., :end], -1, (-1, piece)).transpose(-2, -3)
    right = torch.unflatten(b[..., :end, :], -2, (-1, piece))
    return (left @ right).sum(-3) + a[..., end:] @ b[..., end:, :]


@KERNELS.specialize("argsort", dtypes=NATIVE)
def _argsort(signature: Signature, context: TorchDevice) -> Kernel:
    def kernel(x: Tensor) -> Tensor:
        if x.dtype is torch.bool:
            x = x.to(torch.uint8)
        elif x.is_floating_point() and not context.on_host:
            # CUDA sorts a long row by its bits, so all NaNs get the same, as do both zeros.
            x = torch.where(x.isnan(), math.nan, x + 0.0)
        return torch.argsort(x, dim=signature.params["axis"], stable=True)

    return kernel


@KERNELS.specialize("bitwise_left_shift", "bitwise_right_shift", dtypes=_INTEGERS)
def _shift(signature: Signature, context: TorchDevice) -> Kernel:
    is_left, bits = signature.op.name == "bitwise_left_shift", signature.dtype.bits
    plain: Kernel = getattr(torch, signature.op.name)

    def kernel(x: Tensor, count: Tensor) -> Any:
        if not is_being_traced():
            return plain(x, count)
        # In Triton, a shift by the width or more is undefined.
        inside = (count >= 0) & (count < bits)
        shifted = plain(x, torch.where(inside, count, bits - 1))
        return shifted if x.is_signed() and not is_left else torch.where(inside, shifted, 0)

    return plain if context.on_host else kernel


@KERNELS.register("searchsorted", dtypes=NATIVE - dt.HALF)
def _searchsorted(haystack: Tensor, needles: Tensor, *, side: Any) -> Tensor:
    if haystack.dtype is torch.bool:
        haystack, needles = haystack.to(torch.uint8), needles.to(torch.uint8)
    if not haystack.is_floating_point():
        return torch.searchsorted(haystack.contiguous(), needles.contiguous(), side=side)
    # torch's search goes astray at NaN, so it sees infinities, and the result is corrected.
    missing = haystack.isnan()
    numbers = haystack.shape[0] - missing.sum()
    found = torch.searchsorted(
        haystack.masked_fill(missing, torch.inf), needles.contiguous(), side=side
    )
    of_nan = numbers if side == "left" else haystack.shape[0]
    return torch.where(needles.isnan(), of_nan, torch.minimum(found, numbers))
