"""Activations and softmax, as ONNX's own ops. In float64 they are decomposed."""

from __future__ import annotations

import math
from collections import Counter

from abstract_api.backend import ir
from abstract_graph._onnx.export.carriers import widened
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import (
    NARROW_FLOATS,
    Match,
    Rule,
    Use,
    elementwise,
    lowers,
    made_by,
    matches,
    native,
)
from abstract_graph._onnx.export.rules.scalars import is_moderate
from abstract_graph._onnx.export.rules.sums import total
from abstract_graph._onnx.export.translation import decomposed

# Softmax keeps only a few running sums, whose error grows with the length. Beyond this one, the
# result is normalised again.
_LONGEST_PLAIN_SOFTMAX = 4096

elementwise({"relu": native("Relu")}, NARROW_FLOATS, exact=True, half=True)
elementwise({"sigmoid": native("Sigmoid")}, NARROW_FLOATS, half=True)


def _above_minus_infinity(x: Expr) -> Expr:
    """For `x` times a gate, which at -inf would be NaN. Every gate is 0 long before this limit."""
    return x if x.range.low > -math.inf else x.op("Max", -1000)


@lowers("gelu", dtypes=NARROW_FLOATS, half=True)
def _gelu(use: Use, x: Expr) -> Expr:
    x = _above_minus_infinity(x)
    if use.builder.opset >= 20:
        return x.op("Gelu")
    x = widened(x)
    return (x * 0.5) * ((x / math.sqrt(2)).op("Erf") + 1)  # onnxruntime makes a Gelu of this.


@lowers("gelu_tanh", dtypes=NARROW_FLOATS, half=True)
def _gelu_tanh(use: Use, x: Expr) -> Expr:
    x = _above_minus_infinity(x)
    if use.builder.opset >= 20:
        return x.op("Gelu", approximate="tanh")
    x = widened(x)
    inner = (x + x.op("Pow", 3) * 0.044715) * math.sqrt(2 / math.pi)
    return (x * 0.5) * (inner.op("Tanh") + 1)  # And a FastGelu of this.


@lowers("gelu_backward", dtypes=NARROW_FLOATS)
def _gelu_backward(use: Use, g: Expr, x: Expr) -> Expr:
    x = x.op("Clip", -40, 40)
    density = (x * x * -0.5).op("Exp") * (1 / math.sqrt(2 * math.pi))
    return g * ((x * math.sqrt(0.5)).op("Erf") * 0.5 + 0.5 + x * density)


@lowers("silu", dtypes=NARROW_FLOATS, half=True)
def _silu(use: Use, x: Expr) -> Expr:
    x = _above_minus_infinity(x)
    return x * x.op("Sigmoid")


@lowers("logaddexp", dtypes=NARROW_FLOATS)
def _logaddexp(use: Use, a: Expr, b: Expr) -> Expr:
    if b.number == 0 and not use.shapes[1]:
        return a.op("Softplus")
    return decomposed(use, a, b)[0]


@lowers("clip", dtypes=NARROW_FLOATS, exact=True, half=True)
def _clip(use: Use, x: Expr, low: Expr, high: Expr) -> Expr:
    """Clip takes limits of rank 0, and ignores one that is NaN."""
    are_numbers = None not in (low.number, high.number) and not any(use.shapes[1:])
    if are_numbers and low.number <= high.number:
        return x.op("Clip", low, high)
    return decomposed(use, x, low, high)[0]


@lowers("softmax", "log_softmax", dtypes=NARROW_FLOATS, half=True)
def _softmax(use: Use, x: Expr, *, axis: int) -> Expr:
    is_log, (shape,) = use.signature.op.name == "log_softmax", use.shapes
    kind = "LogSoftmax" if is_log else "Softmax"
    if not isinstance(shape[axis], int) or shape[axis] <= _LONGEST_PLAIN_SOFTMAX:
        return x.op(kind, axis=axis)
    y = widened(x).op(kind, axis=axis)
    sums = total(y.op("Exp") if is_log else y, shape, [axis], True)
    return y - sums.op("Log") if is_log else y / sums


def _positive_part_of(x: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value] | None:
    """For `where(y > 0, a, b)`, those three."""
    choice = made_by(x, "where")
    if not choice or not (test := made_by(choice.inputs[0], "less", "less_equal")):
        return None
    zero, y = test.inputs
    return (y, choice.inputs[1], choice.inputs[2]) if zero.fill == 0 and not zero.shape else None


@matches("where")
def _rectifier(step: ir.Step, uses: Counter[ir.Value]) -> Match | None:
    """`where(x > 0, x, y * factor)`, in which `y` is `x` for LeakyRelu, and its expm1 for Elu."""
    found = _positive_part_of(step.outputs[0])
    if not found or step.signature.dtype not in NARROW_FLOATS or found[0] is not found[1]:
        return None
    x, product = found[0], made_by(found[2], "multiply")
    if not product:
        return None
    y, factor = product.inputs[::-1] if product.inputs[1] is x else product.inputs
    if factor.shape or not isinstance(factor.fill, float) or not is_moderate(factor.fill):
        return None
    power = made_by(y, "expm1")
    inner = _positive_part_of(power.inputs[0]) if power else None
    is_elu = inner and inner[0] is inner[2] is x and inner[1].fill == 0 and not inner[1].shape
    if factor.fill < 0 or not (y is x or is_elu):
        return None
    kind = "Elu" if is_elu else "LeakyRelu"
    return Match([x], Rule(lambda use, x: x.op(kind, alpha=factor.fill), half=True))
