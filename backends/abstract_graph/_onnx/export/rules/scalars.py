"""Float arithmetic with a constant of one element, written so that onnxruntime leaves it alone.

Its optimiser drops an added 0 and a factor of 1, judging both in float32; turns `1 / b * c` into
`c / b`; and moves a factor into a matrix product. Each of those can change the result. Only
a moderate factor may move, as that changes no more than the order of a product's sums does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from abstract_api.backend import dtypes as dt
from abstract_api.backend.tracing import same
from abstract_graph._onnx.export.carriers import widened
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import Use, lowers
from abstract_graph._onnx.export.selection import negated_where, signbit

# Values of `computed_by`: a factor that must stay out of a product, and a product that is exact.
SCALING, OUTER_PRODUCT = "scaling", "outer product"


def _scalars(use: Use, *operands: Expr) -> list[bool]:
    """Which operands the optimiser may know, and see as one number."""
    pairs = zip(operands, use.shapes, strict=True)
    return [x.foldable and all(same(n, 1) for n in shape) for x, shape in pairs]


def _passes_for(x: Expr, number: int) -> bool:
    """Whether the optimiser, which compares in float32, might take `x` for `number`."""
    with np.errstate(all="ignore"):
        return x.known is None or bool(x.known.astype(np.float32).item() == number)


def is_moderate(factor: float | None) -> bool:
    """Whether a factor is near enough to 1 to be moved without overflow or underflow."""
    return factor is not None and 2.0**-12 <= abs(factor) <= 2.0**12


def _operands(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """A runtime may skip the rounding between two nodes of float16, which exact values show."""
    return (a, b) if a.inexact or b.inexact else (widened(a), widened(b))


@lowers("add", "subtract", dtypes=dt.REAL_FLOATING, half=True)
def _sum(use: Use, a: Expr, b: Expr) -> Expr:
    a, b = _operands(a, b)
    adds = use.signature.op.name == "add"
    if any(flag and _passes_for(x, 0) for flag, x in zip(_scalars(use, a, b), (a, b), strict=True)):
        return a.op("Sum", b if adds else -b)
    return a + b if adds else a - b


def apart(x: Expr, shape: Any, *kinds: str) -> Expr:
    """`x`, behind a node that stops a fusion if one of these kinds of node computed it."""
    return x.op("Concat", axis=0) if shape and x.computed_by in kinds else x


def _by_magnitude(f: Callable[[Expr], Expr], scalar: Expr) -> Expr:
    """`f(scalar)` for an odd `f`. A negative number does not pass for 1, and a sign is exact."""
    return negated_where(~signbit(scalar), f(-abs(scalar)))


@lowers("multiply", "divide", dtypes=dt.REAL_FLOATING, half=True)
def _product(use: Use, a: Expr, b: Expr) -> Expr:
    kind = "Mul" if use.signature.op.name == "multiply" else "Div"
    a, b = _operands(a, b)
    first, second = _scalars(use, a, b)
    stays = (first and not is_moderate(a.number)) or (second and not is_moderate(b.number))
    if first or second:
        kinds = [OUTER_PRODUCT, "MatMul"] if stays else [OUTER_PRODUCT]
        a, b = (apart(x, shape, *kinds) for x, shape in zip((a, b), use.shapes, strict=True))
    result = _scaled(use, kind, a, b, first, second)
    if stays:
        result.computed_by = SCALING
    return result


def _scaled(use: Use, kind: str, a: Expr, b: Expr, first: bool, second: bool) -> Expr:
    """The Mul or Div itself. `first` and `second` say which operands are known scalars."""
    if kind == "Div" and a.number == 1 and not use.shapes[0]:
        return b.op("Reciprocal")
    # In float32, only a factor that is exactly 1 is dropped.
    if second and b.dtype is dt.float64 and b.number != 1 and _passes_for(b, 1):
        return _by_magnitude(lambda y: _first_hidden(kind, a, y, first), b)
    return _first_hidden(kind, a, b, first)


def _first_hidden(kind: str, a: Expr, b: Expr, is_scalar: bool) -> Expr:
    """`a * b` or `a / b`, where a scalar `a` must not be taken for 1."""
    at_risk = kind == "Div" or (a.dtype is dt.float64 and a.number != 1)
    if is_scalar and at_risk and _passes_for(a, 1):
        return _by_magnitude(lambda x: x.op(kind, b), a)
    return a.op(kind, b)
