"""The boxes of object detectors."""

from __future__ import annotations

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Size, same
from abstract_api.interop._onnx.ops.table import Static, Tensors, chosen, op


@op
def RoiAlign(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Tensor:
    transformation = coordinate_transformation_mode or (
        "half_pixel" if opset >= 16 else "output_half_pixel"
    )
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = chosen("coordinate_transformation_mode", transformation, shifts)
    is_max = chosen("mode", mode, {"avg": False, "max": True})
    if same(rois.shape[0], 0):
        return xp.zeros((0, x.shape[1], output_height, output_width), dtype=x.dtype)
    left, top, right, bottom = xp.unstack(widened(rois) * spatial_scale - shift, axis=1)
    rows, row_weights, down = _samples(
        top, bottom, output_height, x.shape[2], sampling_ratio, shift
    )
    columns, column_weights, across = _samples(
        left, right, output_width, x.shape[3], sampling_ratio, shift
    )

    pixels, images = xp.moveaxis(widened(x), 1, -1), batch_indices[:, None, None, None]
    total = None
    # One row of taps at a time, as (roi, bin down, bin across, tap across, channel).
    for tap in range(int(rows.shape[2])):
        read = pixels[images, rows[:, :, tap, None, None], columns[:, None]]
        terms = read * (row_weights[:, :, tap, None, None] * column_weights[:, None])[..., None]
        part = xp.max(terms, axis=3) if is_max else xp.sum(terms, axis=3)
        total = part if total is None else xp.maximum(total, part) if is_max else total + part
    assert total is not None
    if not is_max:
        total = total / (down * across)[:, None, None, None]
    return xp.astype(xp.moveaxis(total, -1, 1), x.dtype)


def _samples(
    start: Tensor, end: Tensor, bins: int, size: Size, ratio: int, shift: float
) -> Tensors:
    """Along one axis, the pixels of each bin and their weights, as (roi, bin, tap).

    Last comes each roi's number of samples in a bin, or 1 for a mean that is already taken.
    """
    width = (end - start if shift else xp.clip(end - start, min=1)) / bins
    counts = xp.full_like(width, ratio) if ratio > 0 else xp.ceil(xp.stop_gradient(width))
    most = ratio if ratio > 0 else max(int(xp.max(counts)), 1)
    counts, width, start = (v[:, None, None] for v in (counts, width, start))
    samples = xp.arange(most)
    places = start + width * (xp.arange(bins)[:, None] + (samples + 0.5) / xp.clip(counts, min=1))
    is_read = (samples < counts) & (places >= -1) & (places <= size)
    places = xp.clip(places, 0, size - 1)
    below = xp.astype(xp.floor(places), dt.int64)
    taps = xp.concat([below, xp.clip(below + 1, max=size - 1)], axis=2)
    weights = xp.concat([(1 - (places - below)) * is_read, (places - below) * is_read], axis=2)
    return taps, weights, xp.clip(counts[:, 0, 0], min=1)


@op
def NonMaxSuppression(
    boxes: Tensor,
    scores: Tensor,
    most: Static | None = None,
    iou_threshold: Static | None = None,
    score_threshold: Static | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    boxes, scores = xp.stop_gradient(boxes), xp.stop_gradient(scores)
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    # Each choice depends on the last, so on a GPU this would wait once for each box.
    lows, highs, ratings = map(
        np.asarray, (xp.minimum(first, second), xp.maximum(first, second), scores)
    )
    areas, limit = np.prod(highs - lows, axis=-1), iou_threshold[0] if iou_threshold else 0
    selected = []
    for image, kind in np.ndindex(ratings.shape[:2]):
        low, high, area, rating = lows[image], highs[image], areas[image], ratings[image, kind]
        left = np.argsort(-rating, kind="stable")
        left = left[rating[left] > score_threshold[0]] if score_threshold else left
        for _ in range(most[0] if most else 0):
            if not left.size:
                break
            best, left = left[0], left[1:]
            selected.append((image, kind, best))
            sides = np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])
            shared = np.prod(np.maximum(sides, 0), axis=-1)
            with np.errstate(all="ignore"):  # Two empty boxes give NaN, and do not overlap.
                left = left[~(shared / (area[best] + area[left] - shared) > limit)]
    return xp.asarray(np.array(selected, np.int64).reshape(-1, 3))
