"""Quantised models. Products of integers are exact."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import BITCAST, widened
from abstract_api._array.define.arguments import checked_axis, sizes_agree
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Dim, same
from abstract_api.errors import UnsupportedError
from abstract_api.interop._onnx.element_types import NAMES, NARROW, OURS, dtype_of
from abstract_api.interop._onnx.ops.casts import Cast, integer_range
from abstract_api.interop._onnx.ops.convolution import Conv
from abstract_api.interop._onnx.ops.table import Ints, Tensors, op

_EXACT_TERMS = 256
"""float32 holds any sum of this many products of two integers below 256."""


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Scales or zero points, of the whole of `x`, an axis or blocks, as they broadcast with it."""
    if same(values.size, 1):
        return xp.reshape(values, ())
    axis = checked_axis("quantize", axis, x.ndim)
    if block_size:
        return xp.take(values, xp.arange(x.shape[axis]) // block_size, axis=axis)
    return xp.reshape(values, (-1, *[1] * (x.ndim - axis - 1)))


def _rounded(x: Tensor, zero_point: Tensor | None, name: str) -> Tensor:
    """`x` as integers of the type `name`, which it saturates."""
    y = xp.round(widened(x))
    y = y if zero_point is None else y + zero_point
    return xp.astype(
        xp.clip(y, *integer_range(name)), NARROW[name].holder if name in NARROW else OURS[name]
    )


@op
def QuantizeLinear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = dtype_of(precision) if precision else scale.dtype
    y = xp.astype(x, dtype, copy=False) / xp.astype(_spread(scale, x, axis, block_size), dtype)
    default = "uint8" if zero_point is None else zero_point.dtype.name
    name = NAMES[output_dtype] if output_dtype else default
    shift = None if zero_point is None else _spread(zero_point, x, axis, block_size)
    if "int" in name:
        return _rounded(y, shift, name)
    return Cast(y if shift is None else y + shift, to=output_dtype, saturate=saturate)


@op
def DequantizeLinear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    y = _centred(x, None if zero_point is None else _spread(zero_point, x, axis, block_size))
    y = y * _spread(scale, x, axis, block_size)
    return xp.astype(y, dtype_of(output_dtype) if output_dtype else scale.dtype, copy=False)


@op
def DynamicQuantizeLinear(x: Tensor) -> Tensors:
    ends = xp.zeros(1, dtype=x.dtype) if same(x.size, 0) else x
    low, high = xp.clip(xp.min(ends), max=0), xp.clip(xp.max(ends), min=0)
    scale = xp.where(high == low, 1, (high - low) / 255)
    zero_point = _rounded(-low / scale, None, "uint8")
    return _rounded(x / scale, zero_point, "uint8"), scale, zero_point


def _centred(x: Tensor, zero_point: Tensor | None) -> Tensor:
    y = xp.astype(x, dt.float32, copy=False)
    return y if zero_point is None else y - zero_point


def _by_row(values: Tensor) -> Tensor:
    """A vector that belongs to the left factor of a product has an element for each row."""
    if same(values.size, 1):
        return xp.reshape(values, ())
    return values[:, None] if values.ndim == 1 else values


@op
def MatMulInteger(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    a = _centred(a, None if a_zero_point is None else _by_row(a_zero_point))
    b = _centred(b, b_zero_point)
    inner = b.shape[-2:][0]
    if isinstance(inner, Dim) or b.ndim == 1 or not sizes_agree(a, a.shape[-1:], [inner]):
        return xp.astype(a, dt.int32) @ xp.astype(b, dt.int32)
    # Products of floats are far quicker than those of integers, on every backend.
    runs = [slice(i, i + _EXACT_TERMS) for i in range(0, max(inner, 1), _EXACT_TERMS)]
    return functools.reduce(xp.add, (xp.astype(a[..., r] @ b[..., r, :], dt.int32) for r in runs))


@op
def QLinearMatMul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    scale = _by_row(widened(a_scale)) * widened(b_scale) / _by_row(widened(y_scale))
    y = MatMulInteger(a, b, a_zero_point, b_zero_point) * scale
    return _rounded(y, _by_row(y_zero_point), y_zero_point.dtype.name)


@op
def ConvInteger(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    x = _centred(x, x_zero_point)
    w = _centred(w, None if w_zero_point is None else _spread(w_zero_point, w, 0, 0))
    groups, channels = geometry.get("group", 1), int(w.shape[1])
    taps = math.prod(map(int, w.shape[2:]))
    if taps > _EXACT_TERMS:
        x, w = xp.astype(x, dt.float64), xp.astype(w, dt.float64)
    grouped = xp.reshape(x, (x.shape[0], groups, channels, *x.shape[2:]))

    def part(run: slice) -> Tensor:
        y = Conv(xp.flatten(grouped[:, :, run], 1, 2), w[:, run], **geometry)
        return xp.astype(xp.round(y), dt.int32)

    step = _EXACT_TERMS // taps or channels
    return functools.reduce(xp.add, (part(slice(i, i + step)) for i in range(0, channels, step)))


@op
def QLinearConv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    y = ConvInteger(x, w, x_zero_point, w_zero_point, **geometry)
    y = y if bias is None else y + _spread(bias, y, 1, 0)
    scale = x_scale * _spread(w_scale, y, 1, 0) / y_scale
    return _rounded(y * scale, y_zero_point, y_zero_point.dtype.name)


# Weights in the block formats of GGUF. Each block holds its scales and then its codes.

_NONLINEAR = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_TWICE_E2M1 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]


def _half(blocks: Tensor, at: int) -> Tensor:
    """The float16 at this offset in each block."""
    bits = xp.astype(blocks[:, at : at + 1] + 256 * blocks[:, at + 1 : at + 2], dt.int16)
    return xp.astype(BITCAST(bits, dtype=dt.float16), dt.float32)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Codes of so many bits. Of each `run` of bytes, the lowest fields of all come first."""
    runs = xp.reshape(data, (data.shape[0], data.shape[1] // run, 1, run))
    return xp.flatten(runs >> xp.arange(0, 8, bits, dtype=dt.int32)[:, None] & 2**bits - 1, 1)


def _five_bits(data: Tensor) -> Tensor:
    return _fields(data[:, 4:], 4, 16) + 16 * _fields(data[:, :4], 1, 1)


def _mxfp4(blocks: Tensor) -> Tensor:
    scales = xp.asarray(np.ldexp(np.float32(1), np.arange(256) - 128))[blocks[:, :1]]
    return scales * xp.asarray(_TWICE_E2M1)[_fields(blocks[:, 1:], 4, 16)]


def _q2_k(blocks: Tensor) -> Tensor:
    factors = xp.repeat(blocks[:, :16], 16, axis=1)
    scaled = _half(blocks, 80) * (factors & 15) * _fields(blocks[:, 16:80], 2, 32)
    return scaled - _half(blocks, 82) * (factors >> 4)


_FORMATS: dict[str, tuple[int, int, Callable[[Tensor], Tensor]]] = {
    "gguf:q4_0": (32, 18, lambda b: _half(b, 0) * (_fields(b[:, 2:], 4, 16) - 8)),
    "gguf:q4_1": (32, 20, lambda b: _half(b, 0) * _fields(b[:, 4:], 4, 16) + _half(b, 2)),
    "gguf:q5_0": (32, 22, lambda b: _half(b, 0) * (_five_bits(b[:, 2:]) - 16)),
    "gguf:q5_1": (32, 24, lambda b: _half(b, 0) * _five_bits(b[:, 4:]) + _half(b, 2)),
    "gguf:q8_0": (32, 34, lambda b: _half(b, 0) * xp.astype(b[:, 2:], dt.int8)),
    "gguf:iq4_nl": (
        32,
        18,
        lambda b: _half(b, 0) * xp.asarray(_NONLINEAR)[_fields(b[:, 2:], 4, 16)],
    ),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:q2_k": (256, 84, _q2_k),
}
"""The elements and the bytes of a block, and its decoder."""


@op
def DequantizePacked(x: Tensor, *, format: str, shape: Ints, output_dtype: int = 1) -> Tensor:
    if format not in _FORMATS:
        raise UnsupportedError(f"DequantizePacked knows {', '.join(_FORMATS)}, not {format!r:.80}")
    count, size, decode = _FORMATS[format]
    blocks = xp.reshape(xp.astype(x, dt.int32), (math.prod(shape) // count, size))
    return xp.astype(xp.reshape(decode(blocks), tuple(shape)), dtype_of(output_dtype), copy=False)
