"""Fourier transforms and windows. ONNX keeps a complex number as a last axis of two."""

from __future__ import annotations

import math

import numpy as np

from abstract_api import fft
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import checked_axis
from abstract_api._array.math.complex_numbers import from_parts
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import DType
from abstract_api.interop._onnx.element_types import dtype_of
from abstract_api.interop._onnx.limits import check_size
from abstract_api.interop._onnx.ops.table import Static, op


def _joined(x: Tensor) -> Tensor:
    x = widened(x)
    return from_parts(x[..., 0], x[..., 1]) if x.shape[-1] == 2 else xp.squeeze(x, -1)


def _parted(x: Tensor, dtype: DType) -> Tensor:
    parts = xp.stack([xp.real(x), xp.imag(x)], axis=-1) if x.dtype in dt.COMPLEX else x[..., None]
    return xp.astype(parts, dtype, copy=False)


@op
def DFT(
    x: Tensor,
    length: Static | None = None,
    axis: Static | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Tensor:
    if not isinstance(axis, int):
        axis = axis[0] if axis else -2 if opset >= 20 else 1
    transform = [[fft.fft, fft.ifft], [fft.rfft, fft.irfft]][bool(onesided)][bool(inverse)]
    n = length[0] if length else None
    return _parted(transform(_joined(x), n=n, axis=checked_axis("DFT", axis, x.ndim)), x.dtype)


@op
def STFT(
    signal: Tensor,
    step: Static,
    window: Tensor | None = None,
    length: Static | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    x = widened(signal) if signal.ndim == 2 else _joined(signal)
    width = length[0] if length else x.shape[1] if window is None else window.shape[0]
    starts = xp.arange((x.shape[1] - width) // step[0] + 1) * step[0]
    frames = x[:, starts[:, None] + xp.arange(width)]
    frames = frames if window is None else frames * window
    if onesided and x.dtype not in dt.COMPLEX:
        return _parted(fft.rfft(frames), signal.dtype)
    return _parted(fft.fft(frames)[..., : width // 2 + 1 if onesided else None], signal.dtype)


def _cosines(size: Static, periodic: int, code: int, *coefficients: float) -> Tensor:
    (count,) = size
    check_size(size)
    angles = np.arange(count) * (2 * math.pi / max(count if periodic else count - 1, 1))
    values = sum((-1) ** k * a * np.cos(k * angles) for k, a in enumerate(coefficients))
    return xp.asarray(np.asarray(values).astype(dtype_of(code).numpy))


@op
def HannWindow(size: Static, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosines(size, periodic, output_datatype, 0.5, 0.5)


@op
def HammingWindow(
    size: Static,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: int = 1,
    opset: int,
) -> Tensor:
    coefficients = (alpha, beta) if opset >= 29 else (25 / 46, 21 / 46)
    return _cosines(size, periodic, output_datatype, *coefficients)


@op
def BlackmanWindow(size: Static, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosines(size, periodic, output_datatype, 0.42, 0.5, 0.08)


@op
def MelWeightMatrix(
    bands: Static,
    length: Static,
    rate: Static,
    lowest: Static,
    highest: Static,
    *,
    output_datatype: int = 1,
) -> Tensor:
    check_size([bands[0], length[0] // 2 + 1])
    low, high = (2595 * math.log10(1 + hertz[0] / 700) for hertz in (lowest, highest))
    mels = np.linspace(low, high, bands[0] + 2, endpoint=False)
    edges = (length[0] + 1) * (700 * (10 ** (mels / 2595) - 1)) // rate[0]
    bins = np.arange(length[0] // 2 + 1)[:, None]
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    rising = (bins - left) / np.maximum(peak - left, 1)
    falling = (right - bins) / np.maximum(right - peak, 1)
    weights = np.where(bins == peak, 1, np.clip(np.where(bins < peak, rising, falling), 0, None))
    return xp.asarray(weights.astype(dtype_of(output_datatype).numpy))
