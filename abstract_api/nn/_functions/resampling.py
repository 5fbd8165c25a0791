"""Reading images between their pixels, as torch's `interpolate` and `grid_sample` do."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import (
    sizes_agree,
)
from abstract_api._array.define.op import (
    floats_of,
    tensor_of,
)
from abstract_api._array.nn.windows import spatial_rank
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Dim, Size, larger
from abstract_api.errors import (
    ArgumentError,
    ShapeError,
)
from abstract_api.nn._arguments import (
    checked_size,
)
from abstract_api.nn._functions.adaptive_pooling import adaptive_avg_pool

_Taps = list[tuple[Tensor, Tensor]]
"""For each of the neighbours along one axis, its positions and its weights."""
_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_MODES = "nearest", "nearest-exact", "area", *_RANKS


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys' kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return xp.where(distance < 1, near, xp.where(distance < 2, far, 0))


def _neighbours(at: Tensor, is_cubic: bool) -> _Taps:
    below = xp.floor(at)
    t = at - below
    if not is_cubic:
        return [(below, 1 - t), (below + 1, t)]
    return [(below + k, _cubic(t - k if k <= 0 else k - t, -0.75)) for k in (-1, 0, 1, 2)]


def _smoothed(centres: Tensor, size: int, step: float, is_cubic: bool) -> _Taps:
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
        taps = _neighbours(at if mode == "bicubic" else xp.maximum(at, 0), mode == "bicubic")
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
    if mode not in _MODES:
        raise ArgumentError(f"interpolate: the modes are {', '.join(_MODES)}; not {mode!r}")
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


def _within(at: Tensor, size: Size, padding_mode: str, corners: bool) -> Tensor:
    """Positions brought inside an axis, unless the padding is zeros."""
    if padding_mode == "reflection":
        edge = 0 if corners else -0.5
        span = xp.asarray(larger(size - corners, 1), dtype=at.dtype, device=at.device)
        folded = (at - edge) % (2 * span)
        at = xp.where(folded > span, 2 * span - folded, folded) + edge
    if padding_mode == "zeros":
        return at
    return xp.where(at <= 0, 0, xp.where(at >= size - 1, size - 1, at))


def grid_sample(
    x: Operand,
    grid: Operand,
    /,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """(batch, channels, *spatial) read at the points of `grid`, which is (batch, *points, axes).

    A point has the last spatial axis first, as in (x, y), and runs from -1 to 1 across the image.
    The result is (batch, channels, *points).
    """
    given, grid = floats_of(x, grid)
    x, grid, corners = widened(given), widened(grid), bool(align_corners)
    rank = spatial_rank("grid_sample", x)
    if grid.ndim != x.ndim or not sizes_agree(
        x, [grid.shape[0], grid.shape[-1]], [x.shape[0], rank]
    ):
        raise ShapeError(
            f"grid_sample: a {x.spec} needs a grid of (batch, {'n, ' * rank}{rank}), "
            f"not a {grid.spec}"
        )
    if mode not in ("bilinear", "nearest", "bicubic") or padding_mode not in (
        "zeros",
        "border",
        "reflection",
    ):
        raise ArgumentError(
            "grid_sample: the modes are bilinear, nearest and bicubic, and the padding modes "
            f"zeros, border and reflection; not {mode!r} and {padding_mode!r}"
        )

    def taps_along(size: Size, coordinate: Tensor) -> _Taps:
        at = (coordinate + 1) / 2 * (size - 1) if corners else ((coordinate + 1) * size - 1) / 2
        if mode == "bicubic":
            return [(_within(i, size, padding_mode, corners), w) for i, w in _neighbours(at, True)]
        at = _within(xp.clip(at, -1e9, 1e9), size, padding_mode, corners)
        return [(xp.round(at), xp.ones_like(at))] if mode == "nearest" else _neighbours(at, False)

    pixels = xp.moveaxis(x, 1, -1)
    samples = xp.arange(x.shape[0], device=x.device)[(..., *[None] * rank)]

    def term(taps: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        places = [xp.astype(i, dt.int64) for i, _ in taps]
        held = [xp.clip(i, 0, n - 1) for i, n in zip(places, x.shape[2:], strict=True)]
        is_inside = functools.reduce(operator.and_, map(operator.eq, places, held))
        weight = functools.reduce(operator.mul, (w for _, w in taps))
        return xp.where(is_inside[..., None], pixels[(samples, *held)], 0) * weight[..., None]

    axes = map(taps_along, x.shape[2:], xp.unstack(grid, axis=-1)[::-1])
    total = functools.reduce(xp.add, map(term, itertools.product(*axes)))
    return xp.astype(xp.moveaxis(total, -1, 1), given.dtype)
