"""The four dtypes that a model computes in: bool, int64, float32 and float64.

Runtimes lack many kernels for the others. So a 16-bit float is carried as a float32 and an integer
as an int64, and each result is rounded or wrapped to its own dtype. A uint64 keeps its bits.
"""

from __future__ import annotations

from abstract_api.backend import DType, dtypes as dt
from abstract_graph._onnx.export.builder import Expr

LOWEST, HIGHEST = dt.integer_range(dt.int64)


def carrier(dtype: DType) -> DType:
    """The dtype that holds values of `dtype` inside a model."""
    return dt.int64 if dtype in dt.INTEGRAL else dt.float32 if dtype in dt.HALF else dtype


def rounded(x: Expr, dtype: DType) -> Expr:
    """The values of `dtype` that `x` rounds or wraps to, in their carrier."""
    wide = carrier(dtype)
    return x.cast(wide) if dtype is dt.uint64 else x.cast(wide).cast(dtype).cast(wide)


def ordered(x: Expr, dtype: DType) -> Expr:
    """Numbers that compare as these values of `dtype` do. For integers it is its own inverse."""
    if dtype is dt.bool:
        return x.cast(dt.int64)
    return x ^ LOWEST if dtype is dt.uint64 else x
