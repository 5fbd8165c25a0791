"""Convolutions, and resampling of images."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from abstract_api import nn
from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._transforms.autodiff.grad import vjp
from abstract_api.errors import UnsupportedError
from abstract_api.interop._aten.ops.operands import batched, each
from abstract_api.interop._aten.ops.table import aten


@aten("convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    if x.dtype not in dt.REAL_FLOATING:
        raise UnsupportedError(f"convolution: the importer takes real floats, not {x.dtype}")
    n = weight.ndim - 2
    options: Any = {
        "stride": each(stride, n),
        "padding": each(padding, n),
        "dilation": each(dilation, n),
        "groups": groups,
    }
    if transposed:
        return nn.conv_transpose(x, weight, bias, output_padding=each(output_padding, n), **options)
    return nn.conv(x, weight, bias, **options)


@aten("convolution_backward")
def convolution_backward(
    g: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *options: Any
) -> tuple[Tensor, ...]:
    _, pull_back = vjp(lambda x, weight: convolution(x, weight, None, *options[:-1]), x, weight)
    return *pull_back(g), xp.sum(g, axis=(0, *range(2, g.ndim)))


@aten("col2im")
def col2im(columns: Tensor, size: Sequence[int], *geometry: Sequence[int]) -> Any:
    """Add each column's window back where `unfold` read it."""
    window, dilation, padding, stride = (each(values, 2) for values in geometry)
    padded = [n + 2 * p for n, p in zip(size, padding, strict=True)]
    rows, cols = (
        np.arange(k)[:, None] * d + np.arange(0, n - d * (k - 1), s)
        for n, k, d, s in zip(padded, window, dilation, stride, strict=True)
    )

    def fold(x: Tensor) -> Tensor:
        leading = x.shape[0], x.shape[1] // math.prod(window)
        x = xp.reshape(x, (*leading, *window, rows.shape[1], cols.shape[1]))
        image = xp.zeros((*leading, *padded), dtype=x.dtype)
        image = image.at[:, :, rows[:, None, :, None], cols[None, :, None, :]].add(x)
        return image[:, :, padding[0] : padding[0] + size[0], padding[1] : padding[1] + size[1]]

    return batched(columns, 1, fold)


def _nearest(mode: str) -> Callable[..., Tensor]:
    return lambda x, size, factors: nn.interpolate(x, size, factors, mode)


def _smooth(mode: str, antialias: bool = False) -> Callable[..., Tensor]:
    def upsample(x: Tensor, size: Any, align_corners: bool, factors: Any) -> Tensor:
        if x.dtype not in dt.FLOATING:  # torch has fixed-point weights for these.
            raise UnsupportedError(f"interpolate: convert {x.dtype} to floats for {mode}")
        return nn.interpolate(x, size, factors, mode, align_corners, antialias=antialias)

    return upsample


for _rank, _mode in enumerate(("linear", "bilinear", "trilinear"), 1):
    aten(f"upsample_nearest{_rank}d.vec")(_nearest("nearest"))
    aten(f"_upsample_nearest_exact{_rank}d.vec")(_nearest("nearest-exact"))
    aten(f"upsample_{_mode}{_rank}d.vec")(_smooth(_mode))
aten("upsample_bicubic2d.vec")(_smooth("bicubic"))
aten("_upsample_bilinear2d_aa.vec")(_smooth("bilinear", antialias=True))
aten("_upsample_bicubic2d_aa.vec")(_smooth("bicubic", antialias=True))


@aten("grid_sampler_2d grid_sampler_3d")
def grid_sampler(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    modes: Any = "bilinear", "nearest", "bicubic"
    paddings: Any = "zeros", "border", "reflection"
    return nn.grid_sample(x, grid, modes[mode], paddings[padding], align_corners)
