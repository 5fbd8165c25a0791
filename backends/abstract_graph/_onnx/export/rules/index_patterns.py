"""Runs of indexing ops that are one Gather, Resize or Pad."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from abstract_api.backend import OPS, HostArray, dtypes as dt, ir
from abstract_api.backend.tracing import bounds
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import NARROW_FLOATS, Match, Rule, Use, made_by, matches
from abstract_graph._onnx.export.sizes import is_empty, same_shape, vector


def _taken(y: ir.Value) -> tuple[ir.Value, ir.Value, int] | None:
    """`(x, index, axis)`, if `y` is their `take`: a gather between two transposes."""
    back = made_by(y, "permute_dims")
    gather = back and made_by(back.inputs[0], "gather")
    front = gather and len(gather.inputs) == 2 and made_by(gather.inputs[0], "permute_dims")
    if not (back and gather and front):
        return None
    (axis, *others), index = front.params["axes"], gather.inputs[1]
    rank = len(index.shape)
    order = [*range(rank, rank + axis), *range(rank), *range(rank + axis, len(y.shape))]
    is_take = others == sorted(others) and list(back.params["axes"]) == order
    return (front.inputs[0], index, axis) if is_take else None


def _repeats(x: ir.Value, index: ir.Value, axis: int) -> int:
    """`n` if `index` repeats each position of the axis `n` times in order, and otherwise 0."""
    constant, length = made_by(index, "constant"), x.shape[axis]
    if not constant or len(index.shape) != 1 or not isinstance(length, int) or not length:
        return 0
    positions = constant.params["value"]
    count = len(positions) // length
    return count if np.array_equal(positions, np.arange(length).repeat(count)) else 0


@matches("permute_dims")
def _resize(step: ir.Step, uses: Counter[ir.Value]) -> Match | None:
    """Images whose pixels are repeated, as `interpolate` does for a whole factor."""
    x, scales = step.outputs[0], [1, 1, 1, 1]
    if x.dtype not in NARROW_FLOATS or len(x.shape) != 4:
        return None
    while (found := _taken(x)) and found[2] >= 2 and (count := _repeats(*found)):
        x = found[0]
        scales[found[2]] *= count
    if max(scales) == 1:
        return None

    def emit(use: Use, y: Expr) -> Expr:
        inputs = [y, None, use.builder.constant(scales, dt.float32)]
        modes: dict[str, Any] = {
            "coordinate_transformation_mode": "asymmetric",
            "nearest_mode": "floor",
        }
        return use.builder.node("Resize", inputs, [y.dtype], **modes)[0]

    return Match([x], Rule(emit, exact=True, half=True))


def _border(x: ir.Value, index: ir.Value, axis: int, mode: Any) -> tuple[int, int] | None:
    """The widths before and after, if `index` adds a border to the axis as `pad` does in `mode`."""
    constant, length = made_by(index, "constant"), x.shape[axis]
    if not constant or len(index.shape) != 1 or not isinstance(length, int) or length < 2:
        return None
    positions = constant.params["value"]
    extra = len(positions) - length
    if extra <= 0:
        return None
    before = int(positions[0] if mode == "reflect" else np.sum(positions == 0) - 1)
    widths = before, extra - before
    if min(widths) < 0 or max(widths) >= length:  # onnxruntime reflects only once.
        return None
    return widths if np.array_equal(positions, np.pad(np.arange(length), widths, mode)) else None


@matches("permute_dims")
def _pad_from_inside(step: ir.Step, uses: Counter[ir.Value]) -> Match | None:
    """A border that reflects a tensor, or repeats its edges."""
    y = step.outputs[0]
    if y.dtype not in NARROW_FLOATS or any(bounds(n)[1] == 0 for n in y.shape):
        return None
    for mode in "reflect", "edge":
        x, widths = y, dict[int, tuple[int, int]]()
        while (found := _taken(x)) and found[2] not in widths and (pair := _border(*found, mode)):
            x, widths[found[2]] = found[0], pair
        if widths:
            break
    else:
        return None
    pads = [widths.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(len(y.shape))]
    return Match([x], Rule(lambda use, x: x.op("Pad", pads, mode=mode), exact=True, half=True))


def _weighted(y: ir.Value) -> tuple[ir.Value, int, HostArray, HostArray] | None:
    """`(x, axis, index, weights)`, if `y` is `take(x, index, axis) * weights` of two constants."""
    product = made_by(y, "multiply")
    if not product or not (found := _taken(product.inputs[0])):
        return None
    (x, index, axis), weights = found, product.inputs[1]
    constants = [made_by(v, "constant") for v in (index, weights)]
    along_axis = *index.shape, *[1] * (len(x.shape) - axis - 1)
    if not all(constants) or len(index.shape) != 1 or not same_shape(weights.shape, along_axis):
        return None
    positions, factors = (step.params["value"].ravel() for step in constants if step)
    return x, axis, positions, factors


def _blended(y: ir.Value) -> tuple[ir.Value, int, str] | None:
    """`(x, axis, Resize's coordinate mode)`, if `y` is `x` resized linearly along one axis."""
    add = made_by(y, "add")
    first, second = map(_weighted, add.inputs) if add else (None, None)
    if not (first and second):
        return None
    (x, axis, below, near), (same_x, same_axis, above, far) = first, second
    length, count = x.shape[axis], len(below)
    if x is not same_x or axis != same_axis or not isinstance(length, int) or len(above) != count:
        return None
    if not count or below.min() < 0 or below.max() >= length:
        return None
    if (above != np.minimum(below + 1, length - 1)).any():
        return None
    if far.min() < 0 or near.min() < 0 or abs(near + far - 1).max() > 1e-6:
        return None
    i = np.arange(count)
    places = {
        "half_pixel": np.clip((i + 0.5) * length / count - 0.5, 0, length - 1),
        "align_corners": i * (length - 1) / max(count - 1, 1),
    }
    for mode, at in places.items():
        # Positions are rounded to float32, by us and by a runtime.
        if np.allclose(below + (above - below) * far.astype(float), at, rtol=2**-21, atol=2**-21):
            return x, axis, mode
    return None


@matches("add")
def _bilinear(step: ir.Step, uses: Counter[ir.Value]) -> Match | None:
    """Images that `interpolate` resized along their width and then their height."""
    y = step.outputs[0]
    by_height = _blended(y) if y.dtype is dt.float32 and len(y.shape) == 4 else None
    by_width = _blended(by_height[0]) if by_height else None
    if not (by_height and by_width) or (by_height[1], by_width[1]) != (2, 3):
        return None
    if by_height[2] != by_width[2] or is_empty(y.shape):
        return None
    attrs: dict[str, Any] = {"mode": "linear", "coordinate_transformation_mode": by_width[2]}

    def emit(use: Use, x: Expr) -> Expr:
        inputs = [x, None, None, vector(use.builder, y.shape)]
        return use.builder.node("Resize", inputs, [x.dtype], **attrs)[0]

    return Match([by_width[0]], Rule(emit))


@matches("permute_dims")
def _take(step: ir.Step, uses: Counter[ir.Value]) -> Match | None:
    if not (found := _taken(step.outputs[0])):
        return None
    axis = found[2]
    rule = Rule(lambda use, x, index: x.op("Gather", index, axis=axis), exact=True, half=True)
    return Match(found[:2], rule)


@matches("update_slice")
def _pad(step: ir.Step, uses: Counter[ir.Value]) -> Match | None:
    """A block written into a tensor of one number."""
    (border, x), key = step.inputs, step.params["key"]
    if x.dtype not in NARROW_FLOATS or not isinstance(border.fill, int | float):
        return None
    is_block = all(isinstance(entry, slice) and (entry.step or 1) == 1 for entry in key)
    if not key or not is_block or len(x.shape) != len(key) or is_empty(x.shape):
        return None
    selected = OPS["slice"].resolve((border.spec,), step.signature.attrs).outputs[0]
    before = [0 if entry.start is None else entry.start for entry in key]
    after = [
        whole - n - start for whole, n, start in zip(border.shape, x.shape, before, strict=True)
    ]
    if not same_shape(selected.shape, x.shape) or any(bounds(n)[0] < 0 for n in before + after):
        return None

    def emit(use: Use, y: Expr) -> Expr:
        return y.op("Pad", vector(use.builder, before + after), border.fill)

    return Match([x], Rule(emit, half=True))
