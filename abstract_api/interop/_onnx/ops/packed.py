"""Weights in the block formats of GGUF. Each block holds its scales and then its codes."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import BITCAST
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api.errors import UnsupportedError
from abstract_api.interop._onnx.element_types import dtype_of
from abstract_api.interop._onnx.ops.table import Ints, op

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
