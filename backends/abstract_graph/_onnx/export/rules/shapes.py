"""Making tensors, and rearranging them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from abstract_api import Dim
from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_graph._onnx.export import sizes
from abstract_graph._onnx.export.carriers import carrier, rounded
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import Use, elementwise, lowers

elementwise({"copy": lambda x: x}, exact=True, half=True)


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


@lowers("reshape", exact=True, half=True)
def _reshape(use: Use, x: Expr, *, shape: sizes.Shape) -> Expr:
    sizes.expect_no_negative(use.builder, shape)
    return x if sizes.same_shape(use.shapes[0], shape) else sizes.reshape(x, shape)


@lowers("broadcast_to", exact=True, half=True)
def _broadcast_to(use: Use, x: Expr, *, shape: sizes.Shape) -> Expr:
    sizes.expect_no_negative(use.builder, shape)
    return x if sizes.same_shape(use.shapes[0], shape) else sizes.expand(x, shape)


def transpose(x: Expr, axes: Sequence[int]) -> Expr:
    if list(axes) == sorted(axes):
        return x
    if x.known is not None:
        return x.builder.constants.transposed(x, axes)
    return x.op("Transpose", perm=list(axes))


@lowers("permute_dims", exact=True, half=True)
def _permute_dims(use: Use, x: Expr, *, axes: Sequence[int]) -> Expr:
    return transpose(x, axes)


@lowers("concat", exact=True, half=True)
def _concat(use: Use, first: Expr, *rest: Expr, axis: int) -> Expr:
    return first.op("Concat", *rest, axis=axis)
