"""The dtype to work in, for functions that compare or subtract their data."""

from __future__ import annotations

from abstract_api._array.conversion import widened, with_all_digits
from abstract_api._array.define.op import as_tensors, common_dtype, floats_of
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core.default_float import as_floating
from abstract_api._core.dtypes import DType


def working_floats(*values: Operand) -> tuple[DType, list[Tensor]]:
    """The dtype of the result, and `values` as floats of one dtype that keeps their digits."""
    given = as_tensors(values)
    exact = floats_of(*(with_all_digits(x) if isinstance(x, Tensor) else x for x in given))
    return as_floating(common_dtype(given)), list(map(widened, exact))
