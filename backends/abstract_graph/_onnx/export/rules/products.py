"""Matrix products."""

from __future__ import annotations

import math

from abstract_api.backend import dtypes as dt
from abstract_api.backend.tracing import bounds, same
from abstract_graph._onnx.export.carriers import widened
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import NARROW_FLOATS, Use, lowers
from abstract_graph._onnx.export.rules.scalars import OUTER_PRODUCT, SCALING, apart
from abstract_graph._onnx.export.rules.shapes import transpose
from abstract_graph._onnx.export.rules.sums import total
from abstract_graph._onnx.export.sizes import Shape, are_fixed, reshape, size

# onnxruntime adds the terms of a product with a vector in a row.
_LONGEST_PLAIN_PRODUCT = 16384


@lowers("matmul", half=True)
def _matmul(use: Use, a: Expr, b: Expr) -> Expr:
    left, right = use.shapes
    is_outer = same(left[-1], 1)
    if is_outer:
        a, b = widened(a), widened(b)
    if a.dtype is dt.float64:
        # Older onnxruntime fuses a Transpose into a product that it then has no kernel for.
        a, b = (x if x.known is not None else x.op("Concat", axis=0) for x in (a, b))
    else:
        a, b = apart(a, left, SCALING), apart(b, right, SCALING)
    # Some releases of onnxruntime leave the product with an empty vector uninitialised.
    added = [-2] * (len(left) == 1) + [-1] * (len(right) == 1)
    if len(left) == 1:
        a, left = a.op("Unsqueeze", [0]), (1, *left)
    if len(right) == 1:
        b, right = b.op("Unsqueeze", [1]), (*right, 1)
    rank = len(use.result_shape) + len(added)
    product = _product(a, b, left, right, use.result_shape[: rank - 2])
    if is_outer:
        product.computed_by, product.inexact = OUTER_PRODUCT, a.inexact or b.inexact
    return product.op("Squeeze", added) if added else product


def _product(a: Expr, b: Expr, left: Shape, right: Shape, batch: Shape) -> Expr:
    rows, count, columns = *left[-2:], right[-1]
    may_drift = (same(rows, 1) or same(columns, 1)) and bounds(count)[1] > _LONGEST_PLAIN_PRODUCT
    if not may_drift or a.dtype not in NARROW_FLOATS:
        return a.op("MatMul", b)

    def in_blocks() -> list[Expr]:
        terms = widened(a).op("Unsqueeze", [-1]) * widened(b).op("Unsqueeze", [-3])
        sums = total(terms, [*batch, rows, count, columns], [len(batch) + 1], False)
        return [sums.cast(a.dtype)]

    if are_fixed(count):
        return in_blocks()[0]
    is_short = size(a.builder, count) <= _LONGEST_PLAIN_PRODUCT
    return a.builder.branch(is_short, [a.dtype], lambda: [a.op("MatMul", b)], in_blocks)[0]


@lowers(
    "linear",
    dtypes=frozenset([dt.float16]),
    half=True,
    when=lambda signature: bounds(signature.inputs[0].shape[-1])[0] > 0,
)
def _linear(use: Use, x: Expr, weight: Expr, *bias: Expr, padded: bool) -> Expr:
    """A Gemm, which rounds once. The decomposition would widen the weight."""
    shape = use.shapes[0]
    if not bias and len(shape) > 1:
        return x.op("MatMul", transpose(weight, [1, 0]))
    if len(shape) == 2:
        return x.op("Gemm", weight, *bias, transB=1)
    rows = reshape(x, [math.prod(shape[:-1]), shape[-1]])
    return reshape(rows.op("Gemm", weight, *bias, transB=1), use.result_shape)
