"""The dtype to work in, for functions that compare or subtract their data."""

from __future__ import annotations

from abstract_api._array.conversion import widened
from abstract_api._array.define.op import as_tensors, common_dtype, floats_of
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.default_float import as_floating
from abstract_api._core.dtypes import DType


def widest_float(x: Tensor) -> DType:
    """float64, or float32 if the device of `x` lacks that."""
    return dt.float64 if dt.float64 in getattr(x.device, "dtypes", dt.ALL_DTYPES) else dt.float32


def with_all_digits(x: Tensor) -> Tensor:
    """`x` as the widest float if it holds integers that float32 would round, such as timestamps."""
    return x.astype(widest_float(x)) if x.dtype in dt.INTEGRAL and x.dtype.bits > 16 else x


def working_floats(*values: Operand) -> tuple[DType, list[Tensor]]:
    """The dtype of the result, and `values` as floats of one dtype that keeps their digits."""
    given = as_tensors(values)
    exact = floats_of(*(with_all_digits(x) if isinstance(x, Tensor) else x for x in given))
    return as_floating(common_dtype(given)), list(map(widened, exact))
