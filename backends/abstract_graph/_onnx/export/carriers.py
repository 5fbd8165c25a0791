"""The dtypes that a model holds values in: bool, int64, float16, float32 and float64.

Runtimes lack many kernels for the others. So a bfloat16 is carried as a float32 and an integer as
an int64, and each result is rounded or wrapped to its own dtype. A uint64 keeps its bits.
A complex tensor is two real ones, which at the edge of a graph share a last axis of 2.
"""

from __future__ import annotations

from typing import NamedTuple

from abstract_api.backend import DType, dtypes as dt
from abstract_graph._onnx.export.expr import Expr

LOWEST, HIGHEST = dt.integer_range(dt.int64)


def carrier(dtype: DType) -> DType:
    """The dtype that holds values of `dtype` inside a model."""
    if dtype in dt.INTEGRAL:
        return dt.int64
    return dt.float32 if dtype is dt.bfloat16 else dt.real_dtype(dtype)


def widened(x: Expr) -> Expr:
    """`x`, with float32 in the place of float16."""
    return x.cast(dt.float32) if x.dtype is dt.float16 else x


def rounded(x: Expr, dtype: DType) -> Expr:
    """The values of `dtype` that `x` rounds or wraps to, in their carrier."""
    if dtype is dt.float16:
        return x.cast(dt.float32).cast(dtype)
    wide = carrier(dtype)
    return x.cast(wide) if dtype is dt.uint64 else x.cast(wide).cast(dtype).cast(wide)


def ordered(x: Expr, dtype: DType) -> Expr:
    """Numbers that compare as these values of `dtype` do. For integers it is its own inverse."""
    if dtype is dt.bool:
        return x.cast(dt.int64)
    return x + LOWEST if dtype is dt.uint64 else x


class Complex(NamedTuple):
    real: Expr
    imag: Expr

    def times(self, other: Complex) -> Complex:
        (a, b), (c, d) = self, other
        return Complex(a * c - b * d, a * d + b * c)


def packed(x: Expr | Complex) -> Expr:
    """`x` as one tensor."""
    if isinstance(x, Expr):
        return x
    real, imag = (part.op("Unsqueeze", [-1]) for part in x)
    return real.op("Concat", imag, axis=-1)


def parts(x: Expr) -> Complex:
    """The complex tensor that was packed into `x`."""
    halves = x.builder.node(
        "Split", [x, x.builder.constant([1, 1], dt.int64)], [x.dtype] * 2, axis=-1
    )
    return Complex(*(half.op("Squeeze", [-1]) for half in halves))
