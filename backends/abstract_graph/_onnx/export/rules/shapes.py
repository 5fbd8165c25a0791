"""Making tensors, rearranging them, and multiplying matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from abstract_api import Dim
from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_api.backend.tracing import bounds, same
from abstract_graph._onnx.export import sizes
from abstract_graph._onnx.export.builder import Expr
from abstract_graph._onnx.export.carriers import carrier, rounded
from abstract_graph._onnx.export.rule_table import Use, elementwise, lowers
from abstract_graph._onnx.export.rules.cumulative import widened
from abstract_graph._onnx.export.rules.scalars import apart

elementwise({"copy": lambda x: x}, exact=True)


@lowers("constant", exact=True)
def _constant(use: Use, *, value: HostArray) -> Expr:
    wide = carrier(use.dtype)
    if value.size == 1:
        return use.builder.constant(value.astype(wide.numpy), wide)
    return use.builder.constant(value, use.dtype).cast(wide)


@lowers("full", exact=True)
def _full(use: Use, *, shape: sizes.Shape, fill_value: Any, dtype: DType) -> Expr:
    builder = use.builder
    sizes.expect_no_negative(builder, shape)
    if not isinstance(fill_value, Dim):
        element = np.array(fill_value, dtype.numpy).astype(carrier(dtype).numpy)
        return sizes.filled(builder, shape, element, carrier(dtype))
    number = sizes.size(builder, fill_value)
    if dtype in dt.INTEGRAL and dtype is not dt.int64:
        fits = number >= 0 if dtype is dt.uint64 else rounded(number, dtype).equals(number)
        builder.expect(fits, f"{builder.origin} needs {fill_value} to fit {dtype}")
    return sizes.expand(rounded(number, dtype), shape) if shape else rounded(number, dtype)


@lowers("iota", exact=True)
def _iota(use: Use, *, size: int | Dim) -> Expr:
    sizes.expect_no_negative(use.builder, [size])
    return sizes.iota(use.builder, size)


@lowers("reshape", exact=True)
def _reshape(use: Use, x: Expr, *, shape: sizes.Shape) -> Expr:
    sizes.expect_no_negative(use.builder, shape)
    return sizes.reshape(x, shape)


@lowers("broadcast_to", exact=True)
def _broadcast_to(use: Use, x: Expr, *, shape: sizes.Shape) -> Expr:
    sizes.expect_no_negative(use.builder, shape)
    return sizes.expand(x, shape)


def transpose(x: Expr, axes: Sequence[int]) -> Expr:
    return x if list(axes) == sorted(axes) else x.op("Transpose", perm=axes)


@lowers("permute_dims", exact=True)
def _permute_dims(use: Use, x: Expr, *, axes: Sequence[int]) -> Expr:
    return transpose(x, axes)


@lowers("concat", exact=True)
def _concat(use: Use, first: Expr, *rest: Expr, axis: int) -> Expr:
    return first.op("Concat", *rest, axis=axis)


_LONGEST_PLAIN_PRODUCT = 16384


def _may_drift(a: sizes.Shape, b: sizes.Shape) -> bool:
    """Whether it may be a long product with a vector, whose terms onnxruntime adds in a row."""
    has_vector = min(len(a), len(b)) == 1 or same(a[-2], 1) or same(b[-1], 1)
    return has_vector and bounds(a[-1])[1] > _LONGEST_PLAIN_PRODUCT


@lowers("matmul")
def _matmul(use: Use, a: Expr, b: Expr) -> Expr:
    left, right = map(len, use.shapes)
    if _may_drift(*use.shapes):
        a, b = widened(a), widened(b)
    if a.dtype is dt.float64:
        # Older onnxruntime fuses a Transpose into a product that it then has no kernel for.
        a, b = (x if x.known is not None else x.op("Concat", axis=0) for x in (a, b))
    else:
        a, b = (apart(x, shape, "Mul", "Div") for x, shape in zip((a, b), use.shapes, strict=True))
    # Some releases of onnxruntime leave the product with an empty vector uninitialised.
    product = (a.op("Unsqueeze", [0]) if left == 1 else a).op(
        "MatMul", b.op("Unsqueeze", [1]) if right == 1 else b
    )
    added = [-2] * (left == 1) + [-1] * (right == 1)
    return product.op("Squeeze", added) if added else product
