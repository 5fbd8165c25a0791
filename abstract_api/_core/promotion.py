"""Type promotion: the common dtype of operands whose dtypes differ."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from abstract_api._core import dtypes as dt
from abstract_api._core.default_float import default_float
from abstract_api._core.dims import Dim
from abstract_api._core.dtypes import DType
from abstract_api.errors import DTypeError

_RANK = {
    "bool": 0,
    "signed integer": 1,
    "unsigned integer": 1,
    "real floating": 2,
    "complex floating": 3,
}

SCALAR_TYPES = (bool, int, float, complex, np.generic, Dim)
"""What counts as a scalar operand: it takes the dtype of the tensors that it meets."""
DOUBLE_SCALARS = np.float64, np.complex128


def kind_rank(dtype: DType) -> int:
    """The order of the kinds: bool, integer, real floating, complex."""
    return _RANK[dtype.category]


def _promote_pair(a: DType, b: DType) -> DType:
    if a is b:
        return a
    low, high = sorted((a, b), key=lambda dtype: (kind_rank(dtype), dtype.bits))
    if high in dt.COMPLEX:
        return dt.complex128 if low is dt.float64 else high
    if low in dt.HALF and high in dt.HALF:
        return dt.float32
    if low not in dt.INTEGRAL or high not in dt.INTEGRAL or low.category == high.category:
        return high
    signed, unsigned = (low, high) if low in dt.SIGNED else (high, low)
    if unsigned is dt.uint64:
        raise DTypeError(f"no dtype holds both {a} and {b}; cast one of them with ab.astype")
    return dt.integer_dtype(max(signed.bits, 2 * unsigned.bits), signed=True)


def promote(*dtypes: DType) -> DType:
    """The promoted dtype of tensors of these dtypes, whatever their order."""
    # Highest kind first, so that a float absorbs integers that have no common dtype of their own.
    return functools.reduce(_promote_pair, sorted(dtypes, key=kind_rank, reverse=True))


def floating_dtype(dtype: DType) -> DType:
    """The dtype in which an op on floats takes this one: integers and bools as float32."""
    return dtype if dtype in dt.FLOATING else dt.float32


def scalar_dtype(scalar_type: type) -> DType:
    """The dtype for the kind of number that this type holds, whatever `ab.default_dtype` says."""
    if issubclass(scalar_type, bool | np.bool_):
        return dt.bool
    if issubclass(scalar_type, int | np.integer | Dim) and scalar_type.__name__ != "timedelta64":
        return dt.int64
    if issubclass(scalar_type, float | np.floating) or scalar_type.__name__ == "bfloat16":
        return dt.float32
    if issubclass(scalar_type, complex | np.complexfloating):
        return dt.complex64
    name = f"{scalar_type.__module__}.{scalar_type.__name__}".removeprefix("builtins.")
    raise DTypeError(f"a tensor holds numbers and bools, not {name}")


def promote_with_scalars(dtypes: Iterable[DType], scalar_types: Iterable[type]) -> DType:
    """The promoted dtype of tensors and scalars. A scalar changes only the kind, if anything.

    Where there is no tensor, a NumPy scalar in double precision keeps it.
    """
    scalar_types = list(scalar_types)
    dtypes = list(dtypes) or [dt.as_dtype(kind) for kind in scalar_types if kind in DOUBLE_SCALARS]
    result = promote(dt.bool, *dtypes)
    takes_default = result not in dt.FLOATING
    for default in map(scalar_dtype, scalar_types):
        if kind_rank(default) > kind_rank(result):
            result = _promote_pair(result, default)
    if takes_default and result in dt.FLOATING:
        return _promote_pair(result, default_float())
    return result
