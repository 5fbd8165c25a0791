"""The short-time Fourier transform, its inverse and its windows, with torch's arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from abstract_api import fft
from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import check_matrices, checked_count, sizes_agree
from abstract_api._array.define.inference import check_dtype
from abstract_api._array.define.op import floats_of, fresh, tensor_of
from abstract_api._array.index.gathering import zero_if
from abstract_api._array.shape.rearranging import PADDING_MODES
from abstract_api._array.tensor import Device, Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.default_float import or_default
from abstract_api._core.dims import Size, bounds, same
from abstract_api._core.dtypes import DType
from abstract_api.errors import ArgumentError, ShapeError


def _cosine_sum(
    name: str,
    weights: Sequence[float],
    length: int,
    periodic: bool,
    dtype: DType | None,
    device: Device,
) -> Tensor:
    count = int(checked_count(name, "window_length", length))
    angles = np.arange(count) * (2 * math.pi / max(count - (not periodic), 1))
    values = sum(weight * np.cos(k * angles) for k, weight in enumerate(weights))
    dtype = check_dtype(or_default(dtype), dt.REAL_FLOATING)
    return xp.asarray(np.ones(1) if count == 1 else values, dtype=dtype, device=device)


def hann_window(
    window_length: int, periodic: bool = True, *, dtype: DType | None = None, device: Device = None
) -> Tensor:
    """A raised cosine. If `periodic`, as suits `stft`, it stops a sample short of the period."""
    return _cosine_sum("hann_window", (0.5, -0.5), window_length, periodic, dtype, device)


def hamming_window(
    window_length: int, periodic: bool = True, *, dtype: DType | None = None, device: Device = None
) -> Tensor:
    """Like `hann_window`, raised by 0.08 at its ends."""
    return _cosine_sum("hamming_window", (0.54, -0.46), window_length, periodic, dtype, device)


def blackman_window(
    window_length: int, periodic: bool = True, *, dtype: DType | None = None, device: Device = None
) -> Tensor:
    """Like `hann_window`, with a second cosine that lowers the side lobes."""
    return _cosine_sum(
        "blackman_window", (0.42, -0.5, 0.08), window_length, periodic, dtype, device
    )


def _framing(
    name: str, like: Tensor, n_fft: int, hop: int | None, length: int | None, window: Operand | None
) -> tuple[int, Tensor]:
    """The hop, and the window padded to `n_fft`."""
    n_fft = checked_count(name, "n_fft", n_fft)
    hop = checked_count(name, "hop_length", n_fft // 4 if hop is None else hop)
    length = checked_count(name, "win_length", n_fft if length is None else length)
    if not hop or not 0 < length <= n_fft:
        raise ArgumentError(
            f"{name}: needs hop_length > 0 and 0 < win_length <= n_fft, "
            f"not {hop}, {length} and {n_fft}"
        )
    dtype = dt.real_dtype(like.dtype)
    weights = xp.ones(length, dtype=dtype, device=like.device) if window is None else window
    weights = tensor_of(weights, like)
    if weights.shape != (length,):
        raise ShapeError(f"{name}: win_length is {length}, but the window is a {weights.spec}")
    before = (n_fft - length) // 2
    return hop, xp.pad(weights, (before, n_fft - length - before))


def _positions(frames: Size, hop: int, window: Tensor) -> Tensor:
    starts = xp.arange(frames, device=window.device) * hop
    return starts[:, None] + xp.arange(window.size, device=window.device)


def stft(
    x: Operand,
    /,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Operand | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool = True,
) -> Tensor:
    """The spectra of windowed frames: from (..., samples) to (..., frequencies, frames).

    Frames are `hop_length` apart, by default `n_fft // 4`, and the window is by default flat. With
    `center`, frame `t` is centred on sample `t * hop_length`. A real signal is `onesided` by
    default. Without `return_complex`, a last axis has the real and the imaginary part.
    """
    (signal,) = floats_of(x)
    hop, weights = _framing("stft", signal, n_fft, hop_length, win_length, window)
    if center and signal.ndim:
        widths = [(0, 0)] * (signal.ndim - 1) + [(n_fft // 2, n_fft // 2)]
        signal = xp.pad(signal, widths, PADDING_MODES.get(pad_mode, pad_mode))
    if not signal.ndim or bounds(signal.shape[-1])[1] < n_fft:
        raise ShapeError(f"stft: a frame of {n_fft} does not fit a {signal.spec}")
    frames = signal[..., _positions((signal.shape[-1] - n_fft) // hop + 1, hop, weights)] * weights
    onesided = frames.dtype not in dt.COMPLEX if onesided is None else onesided
    spectra = (fft.rfft if onesided else fft.fft)(
        frames, norm="ortho" if normalized else "backward"
    )
    return (
        fresh(spectra.mT)
        if return_complex
        else xp.stack([spectra.mT.real, spectra.mT.imag], axis=-1)
    )


def istft(
    x: Operand,
    /,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Operand | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """The signal whose `stft` with these arguments is nearest to `x`, cut or padded to `length`.

    It raises `IndexingError` if the windows leave a sample of it uncovered.
    """
    spectra = tensor_of(x)
    check_dtype(spectra.dtype, dt.COMPLEX)
    check_matrices("istft", spectra)
    hop, weights = _framing("istft", spectra, n_fft, hop_length, win_length, window)
    *batch, frequencies, count = spectra.shape
    onesided = not same(frequencies, n_fft) if onesided is None else onesided
    if not sizes_agree(spectra, [frequencies], [n_fft // 2 + 1 if onesided else n_fft]):
        raise ShapeError(f"istft: {frequencies} frequencies do not fit {n_fft=} and {onesided=}")
    if onesided and return_complex:
        raise ArgumentError("istft: a one-sided spectrum is that of a real signal")
    inverse = fft.ifft if return_complex else fft.irfft
    frames = inverse(spectra.mT, n=n_fft, norm="ortho" if normalized else "backward") * weights
    size, positions = (count - 1) * hop + n_fft, _positions(count, hop, weights)
    signal = xp.zeros((*batch, size), dtype=frames.dtype, device=frames.device)
    signal = signal.at[..., positions].add(frames)
    envelope = (
        xp.zeros(size, dtype=weights.dtype, device=weights.device)
        .at[positions]
        .add(weights * weights)
    )
    start = n_fft // 2 if center else 0
    kept = slice(
        start, size - start if length is None else start + checked_count("istft", "length", length)
    )
    fault = "istft: the windows leave a sample uncovered. Use a smaller hop_length, or center=True."
    found = signal[..., kept] / envelope[kept] + zero_if(abs(envelope[kept]) > 1e-11, fault)
    missing = 0 if length is None else length - found.shape[-1]
    return xp.pad(found, [(0, 0)] * len(batch) + [(0, missing)])
