"""Resizing, and reading an image at given points."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from abstract_api import nn
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import checked_axis
from abstract_api._array.shape.manipulation import along
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Dim, Size, larger, same
from abstract_api.errors import FormatError, UnsupportedError
from abstract_api.interop._onnx.limits import check_size
from abstract_api.interop._onnx.ops.table import Ints, Static, chosen, op


class _Axis(NamedTuple):
    """How one axis is resized."""

    size: Size
    length: Size
    """The size of the result."""
    scale: float | None
    """None if it is `length / size`."""
    start: float
    end: float


def _scaled(size: Size, scale: float) -> Size:
    """`floor(size * scale)`, as that is in float32."""
    if isinstance(size, int):
        # A product past the limit on sizes is refused later, and must not overflow here.
        return math.floor(np.float32(size) * np.float32(min(scale, 2.0**64)))
    ratio = Fraction(scale).limit_denominator(4096)
    ratio = ratio if np.float32(ratio) == np.float32(scale) else Fraction(scale)
    return size * ratio.numerator // ratio.denominator


def _sources(lib: Any, axis: _Axis, mode: str) -> tuple[Any, Any]:
    """Where each element of the result lies in the input, and the distance between two.

    `lib` is NumPy if the sizes are known, and else our own functions.
    """

    def floats(size: Size) -> Any:
        return lib.astype(lib.asarray(size), np.float32)

    def unscaled(x: Any) -> Any:
        return x * size / count if axis.scale is None else x / np.float32(axis.scale)

    size, count = floats(axis.size), floats(axis.length)
    i = lib.astype(lib.arange(axis.length), np.float32)
    exact = count if axis.scale is None else size * np.float32(axis.scale)
    gaps = lib.where(count > 1, count - 1, 1)
    centred = unscaled(i + 0.5) - 0.5
    cropped = (axis.start + (axis.end - axis.start) * i / gaps) * (size - 1)
    places = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + size / 2 * (1 - count / exact),
        "pytorch_half_pixel": lib.where(count > 1, centred, 0),
        "align_corners": i * (size - 1) / gaps,
        "asymmetric": unscaled(i),
        "tf_half_pixel_for_nn": unscaled(i + 0.5),
        "tf_crop_and_resize": lib.where(
            count > 1, cropped, (axis.start + axis.end) / 2 * (size - 1)
        ),
    }
    return chosen("coordinate_transformation_mode", mode, places), unscaled(floats(1))


def _cubic(lib: Any, d: Any, a: float) -> Any:
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return lib.where(d <= 1, near, lib.where(d < 2, far, 0))


@op
def Resize(
    x: Tensor,
    roi: Static | None = None,
    scales: Static | None = None,
    sizes: Static | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Tensor:
    if opset < 11:
        return Upsample(x, roi or (), mode=mode)
    listed = [checked_axis("Resize", i, x.ndim) for i in (range(x.ndim) if axes is None else axes)]
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    planned = _planned(x, listed, roi if crops else None, scales, sizes, keep_aspect_ratio_policy)
    reach = chosen("mode", mode, {"nearest": 0, "linear": 1, "cubic": 2})
    y, outside = x, []
    # Last axis first, as in `nn.interpolate`, so that `to_onnx` finds the Resize again.
    for position, axis in reversed(list(zip(listed, planned, strict=True))):
        if same(axis.length, axis.size) and axis[2:] in [(1, 0, 1), (None, 0, 1)]:
            continue
        if same(axis.length, 0):
            y = y[along(position, slice(0))]
            continue
        lib: Any = xp if isinstance(axis.size, Dim) or isinstance(axis.length, Dim) else np
        places, spacing = _sources(lib, axis, coordinate_transformation_mode)
        spread = (..., *[None] * (x.ndim - position - 1))
        if crops:
            outside.append(((places < 0) | (places > axis.size - 1))[spread])
        if not reach:
            roundings = {
                "round_prefer_floor": lib.ceil(places - 0.5),
                "round_prefer_ceil": lib.floor(places + 0.5),
                "floor": lib.floor(places),
                "ceil": lib.ceil(places),
            }
            nearest = lib.astype(chosen("nearest_mode", nearest_mode, roundings), np.int64)
            y = xp.take(y, lib.clip(nearest, 0, axis.size - 1), axis=position)
            continue

        if reach == 1 and not antialias:
            places = lib.minimum(
                lib.maximum(places, 0), lib.astype(lib.asarray(axis.size - 1), np.float32)
            )
        # To antialias, the filter is stretched over all that one element of the result covers.
        stretch = max(float(spacing), 1) if antialias else 1
        radius = math.ceil(reach * stretch)
        taps = (
            lib.floor(places) + lib.astype(lib.arange(1 - radius, radius + 1), np.float32)[:, None]
        )
        distances = lib.abs(taps - places) / stretch
        weights = (
            _cubic(lib, distances, cubic_coeff_a) if reach == 2 else lib.clip(1 - distances, 0, 1)
        )
        if exclude_outside:
            weights = lib.where((taps >= 0) & (taps < axis.size), weights, 0)
        if antialias or exclude_outside:
            total = lib.sum(weights, axis=0)
            weights = weights / lib.where(total == 0, 1, total)
        taps = lib.clip(lib.astype(taps, np.int64), 0, axis.size - 1)
        terms = (xp.take(y, taps[i], axis=position) * weights[i][spread] for i in range(2 * radius))
        y = functools.reduce(xp.add, terms)
    for is_outside in outside:
        y = xp.where(is_outside, extrapolation_value, y)
    return xp.astype(xp.round(y) if x.dtype in dt.INTEGRAL else y, x.dtype, copy=False)


def _planned(
    x: Tensor,
    axes: Ints,
    roi: Static | None,
    scales: Static | None,
    sizes: Static | None,
    policy: str,
) -> list[_Axis]:
    old = [x.shape[axis] for axis in axes]
    starts, ends = (roi[: len(old)], roi[len(old) :]) if roi else ([0] * len(old), [1] * len(old))
    factors: Sequence[float | None]
    if sizes:
        counts, factors = list(sizes), [None] * len(old)
        picks = {"stretch": None, "not_larger": min, "not_smaller": max}
        if pick := chosen("keep_aspect_ratio_policy", policy, picks):
            scale = pick(int(count) / int(size) for count, size in zip(sizes, old, strict=True))
            counts, factors = [int(int(size) * scale + 0.5) for size in old], [scale] * len(old)
    elif scales and min(scales) > 0:
        counts, factors = [_scaled(*pair) for pair in zip(old, scales, strict=True)], scales
    else:
        raise FormatError("Resize needs sizes, or scales that are above 0")
    check_size(counts)
    return [_Axis(*row) for row in zip(old, counts, factors, starts, ends, strict=True)]


@op
def Upsample(x: Tensor, scales: Static, *, mode: str = "nearest") -> Tensor:
    if mode == "nearest" and min(scales) < 1:
        raise UnsupportedError("before opset 11, ONNX does not say which elements shrinking keeps")
    return Resize(
        x,
        None,
        scales,
        coordinate_transformation_mode="asymmetric",
        mode=mode,
        nearest_mode="floor",
        opset=11,
    )


@op
def GridSample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    modes: dict[str, Any] = {"linear": "bilinear", "cubic": "bicubic"}
    y = nn.grid_sample(x, grid, modes.get(mode, mode), padding_mode, bool(align_corners))  # type: ignore[arg-type]
    return xp.astype(y, x.dtype, copy=False)


@op
def AffineGrid(theta: Tensor, size: Static, *, align_corners: int = 0) -> Tensor:
    wide = widened(theta)

    def points(count: Size) -> Tensor:
        i = xp.astype(xp.arange(count), wide.dtype)
        return 2 * i / larger(count - 1, 1) - 1 if align_corners else (2 * i + 1) / count - 1

    axes = xp.meshgrid(*map(points, size[2:]), indexing="ij")
    places = xp.stack([*axes[::-1], xp.ones_like(axes[0])], axis=-1)
    grid = xp.flatten(places, 0, -2) @ wide.mT
    return xp.astype(xp.reshape(grid, (theta.shape[0], *size[2:], len(axes))), theta.dtype)
