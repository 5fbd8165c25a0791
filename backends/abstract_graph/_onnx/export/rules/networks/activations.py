"""Activations and softmax, as ONNX's own ops. In float64 they are decomposed."""

from __future__ import annotations

import math

from abstract_graph._onnx.export.carriers import widened
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import (
    NARROW_FLOATS,
    Use,
    elementwise,
    lowers,
    native,
)
from abstract_graph._onnx.export.rules.sums import total
from abstract_graph._onnx.export.translation import decomposed

# Softmax keeps only a few running sums, whose error grows with the length. Beyond this one, the
# result is normalised again.
_LONGEST_PLAIN_SOFTMAX = 4096

elementwise({"relu": native("Relu")}, NARROW_FLOATS, exact=True, half=True)
elementwise({"sigmoid": native("Sigmoid")}, NARROW_FLOATS, half=True)


def _above_minus_infinity(x: Expr) -> Expr:
    """For `x` times a gate, which at -inf would be NaN. Every gate is 0 long before this limit."""
    # Unlike a Max, a Clip is fused into a Conv before it.
    return x if x.range.low > -math.inf else x.op("Clip", -1000, math.inf)


@lowers("gelu", dtypes=NARROW_FLOATS, half=True)
def _gelu(use: Use, x: Expr) -> Expr:
    x = _above_minus_infinity(x)
    if use.builder.opset >= 20:
        return x.op("Gelu")
    x = widened(x)
    return (x * 0.5) * ((x / math.sqrt(2)).op("Erf") + 1)  # onnxruntime makes a Gelu of this.


# onnxruntime's FastGelu fails at rank 0.
@lowers(
    "gelu_tanh",
    dtypes=NARROW_FLOATS,
    half=True,
    when=lambda signature: signature.inputs[0].shape != (),
)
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
