"""Giving a caller that lacks a dtype the nearest that it has, with no integer wrapping on the way.

The op is not registered, as no file can hold it and no backend needs a kernel for it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.define.op import Op
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import DTYPE
from abstract_api._core.dtypes import DType
from abstract_api._core.op_record import Signature
from abstract_api._dispatch.immediate import ImmediateContext, ImmediateTensorHandle, Kernel
from abstract_api.errors import RangeError
from abstract_api.rtti import cast


def narrowed(x: Tensor, dtype: DType) -> Tensor:
    """`x` as `dtype`. Floats are rounded, and an integer that does not fit raises."""
    if x.dtype is dtype or dtype not in dt.INTEGRAL:
        return xp.astype(x, dtype, copy=False)
    return NARROW(x, dtype=dtype)


def _drive(signature: Signature, context: ImmediateContext) -> Kernel:
    dtype = signature.params["dtype"]

    def kernel(array: Any) -> Any:
        wide = context.to_numpy(array)
        narrow = np.asarray(wide).astype(dtype.numpy)
        if (narrow != wide).any():
            raise RangeError(
                f"an integer is out of range for {dtype}, which the caller has in place of "
                f"{signature.inputs[0].dtype}. Cast it in the native function if it is to wrap."
            )
        return cast(context.constant(narrow), ImmediateTensorHandle).native

    return kernel


NARROW = Op(
    "native_narrow",
    ("x",),
    attrs={"dtype": DTYPE},
    dtype=lambda x, dtype: ((x,), dtype),
    shape=lambda x, dtype: x.shape,
    driver=_drive,
    batch=lambda lanes: lanes.again(*lanes.inputs),
    widens=False,
)
