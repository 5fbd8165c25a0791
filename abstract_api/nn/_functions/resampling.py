"""`interpolate`: resizing images, as torch does."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import check_choice
from abstract_api._array.define.op import floats_of, tensor_of
from abstract_api._array.nn.windows import spatial_rank
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Dim, Size, larger, same
from abstract_api.errors import ArgumentError, ShapeError
from abstract_api.nn._arguments import checked_size
from abstract_api.nn._functions.adaptive_pooling import adaptive_avg_pool

Taps = list[tuple[Tensor, Tensor]]
"""For each of the neighbours along one axis, its positions and its weights."""
_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_MODES = "nearest", "nearest-exact", "area", *_RANKS


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys' kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return xp.where(distance < 1, near, xp.where(distance < 2, far, 0))


def neighbours(at: Tensor, is_cubic: bool) -> Taps:
    """The two or four pixels around each position."""
    below = xp.floor(at)
    t = at - below
    if not is_cubic:
        return [(below, 1 - t), (below + 1, t)]
    return [(below + k, _cubic(t - k if k <= 0 else k - t, -0.75)) for k in (-1, 0, 1, 2)]


def _smoothed(centres: Tensor, size: int, step: float, is_cubic: bool) -> Taps:
    """The kernel is stretched over all the inputs that an output covers."""
    width = max(step, 1)
    reach = width * (1 + is_cubic)
    first = xp.floor(centres - reach + 0.5)
    places = first + xp.arange(2 * math.ceil(reach) + 1, device=centres.device)[:, None]
    distance = abs(places + 0.5 - centres) / width
    weights = _cubic(distance, -0.5) if is_cubic else xp.maximum(1 - distance, 0)
    weights = xp.where((places >= 0) & (places < size), weights, 0)
    return list(zip(xp.unstack(places), xp.unstack(weights / xp.sum(weights, axis=0)), strict=True))


def _resized(
    x: Tensor,
    axis: int,
    count: Size,
    factor: float | None,
    mode: str,
    corners: bool,
    antialias: bool,
) -> Tensor:
    size, is_nearest = x.shape[axis], mode.startswith("nearest")
    if same(size, count) and not is_nearest and (antialias or mode != "bicubic"):
        factor = None  # torch leaves such an axis as it is, even if the factor is not quite 1.
    # Positions are rounded as torch's are, which decides between two equally near pixels.
    dtype = dt.float32 if is_nearest else x.dtype
    i = xp.astype(xp.arange(count, device=x.device), dtype)
    if corners:
        step = xp.asarray(size - 1, dtype=dtype) / larger(count - 1, 1)
    else:
        step = (
            xp.asarray(1 / factor, dtype=dtype) if factor else xp.asarray(size, dtype=dtype) / count
        )

    def taken(places: Tensor) -> Tensor:
        return xp.take(x, xp.clip(xp.astype(places, dt.int64), 0, size - 1), axis=axis)

    if is_nearest:
        return taken(xp.floor((i if mode == "nearest" else i + 0.5) * step))
    if antialias:
        ratio = (
            1 / factor
            if factor and not corners
            else (int(size) - corners) / max(int(count) - corners, 1)
        )
        taps = _smoothed((i + 0.5) * step, size, ratio, mode == "bicubic")
    else:
        at = i * step if corners else (i + 0.5) * step - 0.5
        taps = neighbours(at if mode == "bicubic" else xp.maximum(at, 0), mode == "bicubic")
    along = (..., *[None] * (x.ndim - axis - 1))
    return functools.reduce(xp.add, (taken(places) * weights[along] for places, weights in taps))


def _output_sizes(x: Tensor, size: Any, scale_factor: Any) -> tuple[list[Size], list[Any]]:
    rank = spatial_rank("interpolate", x)
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate: give either `size` or `scale_factor`")
    given = scale_factor if size is None else size
    given = list(given) if isinstance(given, tuple | list) else [given] * rank
    if len(given) != rank:
        raise ShapeError(f"interpolate: {given} does not fit the spatial axes of {x.spec}")
    if size is not None:
        return [checked_size("interpolate", "size", n) for n in given], [None] * rank
    if not all(isinstance(f, numbers.Real) and 0 < float(f) < math.inf for f in given):
        raise ArgumentError(f"interpolate: `scale_factor` must be above 0, not {scale_factor!r}")

    def scaled(n: Size, factor: float) -> Size:
        top, bottom = Fraction(float(factor)).limit_denominator(1 << 16).as_integer_ratio()
        return n * top // bottom if isinstance(n, Dim) else math.floor(n * factor)

    return [checked_size("interpolate", "size", n) for n in map(scaled, x.shape[2:], given)], given


def interpolate(
    x: Operand,
    /,
    size: Size | Sequence[Size] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """(batch, channels, *spatial) resized to `size`, or by `scale_factor`.

    The modes are nearest, nearest-exact, area, and for 1 to 3 axes linear, bilinear or bicubic, and
    trilinear. For those four, `align_corners` lines up the centres of the corner pixels instead of
    their edges, and `antialias` smooths what is shrunk.
    """
    x = tensor_of(x)
    sizes, factors = _output_sizes(x, size, scale_factor)
    check_choice("interpolate", "mode", mode, _MODES)
    if _RANKS.get(mode, len(sizes)) != len(sizes):
        raise ShapeError(f"interpolate: {mode} is for {_RANKS[mode]} spatial axes, not a {x.spec}")
    if mode not in _RANKS and (align_corners is not None or antialias):
        raise ArgumentError(f"interpolate: `align_corners` and `antialias` do not apply to {mode}")
    if mode == "area":
        return adaptive_avg_pool(x, list(map(int, sizes)))
    x = floats_of(x)[0] if mode in _RANKS else x
    y = widened(x) if mode in _RANKS else x
    with x.device:
        for axis in reversed(range(2, x.ndim)):
            factor = None if recompute_scale_factor else factors[axis - 2]
            y = _resized(y, axis, sizes[axis - 2], factor, mode, bool(align_corners), antialias)
    return xp.astype(y, x.dtype, copy=False)
