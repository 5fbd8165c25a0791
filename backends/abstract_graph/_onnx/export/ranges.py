"""Bounds on the elements of each value, which tell where a guard is not needed.

    x = gather(table, tokens)      x is within [-0.9, 1.2], as the table is
    y = layer_norm(x, w, b)        its squares cannot overflow, and y is within [-31, 31]
    z = gelu(y)                    y has no -inf, for which Gelu would give NaN

The bounds ignore rounding, so whoever relies on one leaves a wide margin.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from abstract_api import finfo
from abstract_api.backend import DType, HostArray, dtypes as dt, ir
from abstract_api.backend.tracing import bounds

# Under this, a norm's epsilon does not outweigh the squares that underflow in float32.
SMALLEST_EPSILON = 2.0**-80
# A score under this is lost in rounding when it is added to the largest float32.
LARGEST_SCORE = 1e30


class Range(NamedTuple):
    """Every element is from `low` to `high`, or if `nan` is set, may be NaN."""

    low: float
    high: float
    nan: bool = False

    @property
    def reach(self) -> float:
        """The greatest magnitude."""
        return max(-self.low, self.high)

    @property
    def is_finite(self) -> bool:
        return not self.nan and self.reach < math.inf


ANYTHING = Range(-math.inf, math.inf, True)
_ZERO = Range(0, 0)


def range_of(array: HostArray) -> Range:
    """The range of a real array."""
    with np.errstate(all="ignore"):
        low, high = (float(array.min()), float(array.max())) if array.size else (0, 0)
    return ANYTHING if math.isnan(low) or math.isnan(high) else Range(low, high)


def _hull(*xs: Range) -> Range:
    return Range(min(x.low for x in xs), max(x.high for x in xs), any(x.nan for x in xs))


def _sum(a: Range, b: Range) -> Range:
    clash = math.inf in (min(a.high, -b.low), min(b.high, -a.low))
    return ANYTHING if clash else Range(a.low + b.low, a.high + b.high, a.nan or b.nan)


def _negative(x: Range) -> Range:
    return Range(-x.high, -x.low, x.nan)


def _product(a: Range, b: Range) -> Range:
    if math.inf in (a.reach, b.reach):
        return ANYTHING
    corners = [x * y for x in a[:2] for y in b[:2]]
    return Range(min(corners), max(corners), a.nan or b.nan)


def _quotient(a: Range, b: Range) -> Range:
    return _product(a, Range(1 / b.high, 1 / b.low, b.nan)) if b.low > 1e-30 else ANYTHING


def _dot(a: Range, b: Range, count: Any) -> Range:
    """For a sum of `count` products."""
    return _product(_product(a, b), Range(0, bounds(count)[1]))


def _maximum(a: Range, b: Range) -> Range:
    return Range(max(a.low, b.low), max(a.high, b.high), a.nan or b.nan)


def _minimum(a: Range, b: Range) -> Range:
    return _negative(_maximum(_negative(a), _negative(b)))


def _gated(x: Range) -> Range:
    return Range(-1, max(x.high, 0), x.nan)


def _wave(x: Range) -> Range:
    return Range(-1, 1, not x.is_finite)


def _mean(step: ir.Step, x: Range) -> Range:
    is_plain = x.reach < 1e20 and all(bounds(n)[0] > 0 for n in step.inputs[0].shape)
    return _hull(x, _ZERO) if is_plain else ANYTHING


def _matmul(step: ir.Step, a: Range, b: Range) -> Range:
    left = step.inputs[0].producer
    if left and left.op.name == "softmax" and left.params["axis"] == len(left.inputs[0].shape) - 1:
        return _dot(a, b, 1)  # Its rows add up to 1.
    return _dot(a, b, step.inputs[0].shape[-1])


def _norm(step: ir.Step, x: Range, weight: Range, bias: Range = _ZERO) -> Range:
    if not step.params["eps"] >= SMALLEST_EPSILON:
        return ANYTHING
    reach = math.sqrt(bounds(step.inputs[0].shape[-1])[1])
    nan = x.nan or x.reach > 1e30
    return _sum(_product(Range(-reach, reach, nan), weight), bias)


def scores_fit(q: Range, k: Range, size: Any, scale: float | None) -> bool:
    """Whether the scores of attention stay far from overflowing, with the scale or without."""
    return _dot(q, k, size).reach * max(abs(scale or 1), 1) < LARGEST_SCORE


def _attention(step: ir.Step, q: Range, k: Range, v: Range, mask: Range = _ZERO) -> Range:
    fits = scores_fit(q, k, step.inputs[0].shape[-1], step.params["scale"])
    nan = q.nan or k.nan or mask.nan or mask.high > LARGEST_SCORE or not (fits and v.is_finite)
    return _hull(v, _ZERO)._replace(nan=nan)


_MOVING = "broadcast_to", "copy", "gather", "max", "max_pool", "min", "permute_dims", "reshape"
_ELEMENTWISE: dict[str, Callable[..., Range]] = {
    **dict.fromkeys([*_MOVING, "astype", "slice"], lambda x, *_: x),
    **dict.fromkeys(["scatter", "update_slice"], lambda x, updates, *_: _hull(x, updates)),
    **dict.fromkeys(["gelu", "gelu_tanh", "silu"], _gated),
    **dict.fromkeys(["erf", "tanh"], lambda x: Range(-1, 1, x.nan)),
    **dict.fromkeys(["cos", "sin"], _wave),
    "abs": lambda x: Range(0, x.reach, x.nan),
    "add": _sum,
    "clip": lambda x, low, high: _minimum(_maximum(x, low), high),
    "concat": _hull,
    "divide": _quotient,
    "maximum": _maximum,
    "minimum": _minimum,
    "multiply": _product,
    "negative": _negative,
    "relu": lambda x: _maximum(x, _ZERO),
    "sigmoid": lambda x: Range(0, 1, x.nan),
    "softmax": lambda x: Range(0, 1, not x.is_finite),
    "subtract": lambda a, b: _sum(a, _negative(b)),
    "where": lambda condition, a, b: _hull(a, b),
}
_BY_STEP: dict[str, Callable[..., Range]] = {
    "attention": _attention,
    "avg_pool": _mean,
    "constant": lambda step: range_of(step.params["value"]),
    "conv": lambda step, x, w: _dot(x, w, math.prod(step.inputs[1].shape[1:])),
    "layer_norm": _norm,
    "linear": lambda step, x, w, b=_ZERO: _sum(_dot(x, w, step.inputs[0].shape[-1]), b),
    "matmul": _matmul,
    "mean": _mean,
    "rms_norm": _norm,
}


def any_of(dtype: DType) -> Range:
    """What the dtype alone tells."""
    if dtype in dt.FLOATING:
        return ANYTHING
    low, high = (0, 1) if dtype is dt.bool else dt.integer_range(dtype)
    return Range(float(low), float(high))


def infer(step: ir.Step, inputs: Sequence[Range]) -> list[Range]:
    """The ranges of the outputs of a step. Only those of real floats are worked out."""
    found, name = [any_of(value.dtype) for value in step.outputs], step.op.name
    if not found or (dtype := step.outputs[0].dtype) not in dt.REAL_FLOATING:
        return found
    if name == "full" and isinstance(fill := step.params["fill_value"], int | float):
        found[0] = range_of(np.array(fill, float))
    elif name in _ELEMENTWISE:
        found[0] = _ELEMENTWISE[name](*inputs)
    elif name in _BY_STEP:
        found[0] = _BY_STEP[name](step, *inputs)
    (low, high, nan), limit = found[0], float(finfo(dtype).max) / 2
    if name not in _MOVING and (low < -limit or high > limit):
        # Partial sums that overflow both ways give NaN.
        nan |= name in ("conv", "linear", "matmul")
        low, high = -math.inf if low < -limit else low, math.inf if high > limit else high
        found[0] = Range(min(low, limit), max(high, -limit), nan)
    return found
