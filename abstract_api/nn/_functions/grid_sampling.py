"""`grid_sample`: reading images at any points, as torch does."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Literal

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import check_choice, sizes_agree
from abstract_api._array.define.op import floats_of
from abstract_api._array.nn.windows import spatial_rank
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Size, larger
from abstract_api.errors import ShapeError
from abstract_api.nn._functions.resampling import Taps, neighbours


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
    check_choice("grid_sample", "mode", mode, ("bilinear", "nearest", "bicubic"))
    check_choice("grid_sample", "padding_mode", padding_mode, ("zeros", "border", "reflection"))

    def taps_along(size: Size, coordinate: Tensor) -> Taps:
        at = (coordinate + 1) / 2 * (size - 1) if corners else ((coordinate + 1) * size - 1) / 2
        if mode == "bicubic":
            return [(_within(i, size, padding_mode, corners), w) for i, w in neighbours(at, True)]
        at = _within(xp.clip(at, -1e9, 1e9), size, padding_mode, corners)
        return [(xp.round(at), xp.ones_like(at))] if mode == "nearest" else neighbours(at, False)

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
