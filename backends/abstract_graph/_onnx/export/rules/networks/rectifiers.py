"""Activations that are traced as a few ops in a row, and are one op in ONNX."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from abstract_api.backend import ir
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import NARROW_FLOATS, Match, Rule, Use, made_by, matches
from abstract_graph._onnx.export.rules.scalars import is_moderate
from abstract_graph._onnx.export.sizes import same_shape


def _number(x: ir.Value) -> float | None:
    """The value of a known float of rank 0."""
    return x.fill if isinstance(x.fill, float) and not x.shape else None


class _Choice(NamedTuple):
    """`where` on a comparison of `x` with a number."""

    x: ir.Value
    limit: float
    below: ir.Value
    above: ir.Value
    if_nan: ir.Value
    """Which of the two a NaN gets, as every comparison with it is false."""


def _choice(y: ir.Value) -> _Choice | None:
    step = made_by(y, "where") if y.dtype in NARROW_FLOATS else None
    if not step or not (test := made_by(step.inputs[0], "less", "less_equal")):
        return None
    (left, right), (_, a, b) = test.inputs, step.inputs
    if (limit := _number(right)) is not None:
        return _Choice(left, limit, a, b, if_nan=b)
    return None if (limit := _number(left)) is None else _Choice(right, limit, b, a, if_nan=b)


def _with_number(y: ir.Value, name: str) -> tuple[ir.Value, float] | None:
    """If `y` is the op `name` of a tensor and a moderate number, the tensor and the number."""
    step = made_by(y, name)
    orders = [step.inputs, step.inputs[::-1]][: 1 + (name != "divide")] if step else []
    return next(((x, n) for x, other in orders if (n := _number(other)) and is_moderate(n)), None)


@matches("where")
def _rectifier(step: ir.Step, uses: Counter[ir.Value]) -> Match | None:
    """`x` above zero, and below it a multiple of `x` or of its `expm1`."""
    choice = _choice(step.outputs[0])
    if not choice or choice.limit != 0 or choice.above is not choice.x:
        return None
    x, product = choice.x, made_by(choice.below, "multiply")
    if not product or not same_shape(x.shape, choice.below.shape):
        return None
    scaled, alpha = _with_number(choice.below, "multiply") or (x, 0.0)
    if alpha > 0 and (scaled is x or _is_elu_tail(scaled, choice)):
        kind = "LeakyRelu" if scaled is x else "Elu"
        return Match([x], Rule(lambda use, x: x.op(kind, alpha=alpha), half=True))
    slopes = made_by(product.inputs[1], "constant")
    # An infinite slope gives NaN at zero, where PRelu may take the other side.
    if product.inputs[0] is not x or not slopes or not np.isfinite(slopes.params["value"]).all():
        return None
    return Match(product.inputs, Rule(lambda use, x, slope: x.op("PRelu", slope), half=True))


def _is_elu_tail(y: ir.Value, outer: _Choice) -> bool:
    """Whether `y` is `expm1(min(x, 0))` by `where`, and one of the two choices keeps a NaN."""
    power, x = made_by(y, "expm1"), outer.x
    if not power or not (inner := _choice(power.inputs[0])):
        return False
    is_minimum = inner.x is inner.below is x and inner.limit == _number(inner.above) == 0
    return is_minimum and x in (outer.if_nan, inner.if_nan)


def _clipped(y: ir.Value) -> tuple[ir.Value, float, float] | None:
    """`(x, low, high)`, if `y` is `x` clipped to two numbers by `clip` or by `where`."""
    x, low, high = y, -float("inf"), float("inf")
    if step := made_by(y, "clip"):
        x, low, high = _clipped(step.inputs[0]) or (step.inputs[0], low, high)
        floor, ceiling = map(_number, step.inputs[1:])
        if floor is None or ceiling is None or not floor < ceiling:
            return None
        low, high = max(low, floor), min(high, ceiling)
    elif (outer := _choice(y)) and (inner := _choice(outer.above)):
        is_flat = _number(outer.below) == outer.limit and _number(inner.above) == inner.limit
        keeps_nan = outer.if_nan is outer.above and inner.if_nan is inner.below
        if is_flat and keeps_nan and outer.x is inner.x is inner.below:
            x, low, high = outer.x, outer.limit, inner.limit
    return (x, low, high) if x is not y and low < high else None


@matches("where")
def _hard_tanh(step: ir.Step, uses: Counter[ir.Value]) -> Match | None:
    """A clip written as two choices, as it is where the limits are to get no gradient."""
    if not (found := _clipped(step.outputs[0])):
        return None
    x, low, high = found
    return Match([x], Rule(lambda use, x: x.op("Clip", low, high), exact=True, half=True))


@matches("clip", "divide")
def _hard_sigmoid(step: ir.Step, uses: Counter[ir.Value]) -> Match | None:
    """`clip(x * alpha + beta, 0, top) / top`. In a hard swish, a factor comes before dividing."""
    y, top = _with_number(step.outputs[0], "divide") or (step.outputs[0], 1.0)
    factors: list[ir.Value] = []
    if product := made_by(y, "multiply"):
        *factors, y = product.inputs
    found = _clipped(y) if y.dtype in NARROW_FLOATS else None
    if not found or found[1:] != (0, top) or not (shifted := _with_number(found[0], "add")):
        return None
    x, alpha = _with_number(shifted[0], "multiply") or (shifted[0], 1.0)
    if abs(beta := shifted[1] / top) > 1 or (factors and factors[0] is not x):
        return None

    def emit(use: Use, x: Expr, *factor: Expr) -> Expr:
        gate = x.op("HardSigmoid", alpha=alpha / top, beta=beta)
        return factor[0] * gate if factor else gate

    return Match([x, *factors], Rule(emit, half=True))
