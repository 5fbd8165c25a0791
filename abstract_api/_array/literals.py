"""Numbers and lists of them, which have no dtype until they meet other operands.

Alone, `[0.1]` is float32. Beside a float64 it would be promoted after its digits were lost, so it
is read as float64 in the first place. Its kind stays its own, as it may be a mask or an index.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Device, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import DType
from abstract_api._core.host import SEQUENCE_TYPES, dtype_of_leaves, leaf_types
from abstract_api._core.promotion import promote
from abstract_api.errors import RangeError

_NUMBERS = frozenset([bool, int, float, complex])


def is_literal(value: object) -> bool:
    """Whether `value` is a Python number or a sequence. A NumPy float64 does not count."""
    return type(value) in _NUMBERS or isinstance(value, SEQUENCE_TYPES)


def flattened(data: Any) -> list[Any]:
    """The leaves of nested sequences."""
    if not isinstance(data, SEQUENCE_TYPES):
        return [data]
    return [leaf for part in data for leaf in flattened(part)]


def own_dtype(literal: Any) -> DType:
    """The dtype that a literal has when it meets nothing."""
    types = leaf_types(literal)
    if Tensor in types:
        types = types - {Tensor} | {x.dtype for x in flattened(literal) if isinstance(x, Tensor)}
    return dtype_of_leaves(types)


def read(literal: Any, own: DType, others: Sequence[DType], device: Device) -> Tensor:
    """A tensor for a literal whose dtype alone is `own`, beside operands of the dtypes `others`."""
    floats = [dt.real_dtype(dtype) for dtype in others if dtype in dt.FLOATING]
    if own in dt.FLOATING:
        if floats and leaf_types(literal) <= _NUMBERS:  # Whatever the default, these decide.
            own = dt.complex64 if own in dt.COMPLEX else dt.float32
        return xp.asarray(literal, dtype=promote(own, *floats), device=device)
    if own is dt.int64 and dt.uint64 in others and leaf_types(literal) <= _NUMBERS:
        with contextlib.suppress(RangeError):
            return xp.asarray(literal, dtype=dt.uint64, device=device)
    try:
        return xp.asarray(literal, device=device)
    except RangeError:
        if not floats:
            raise
    return xp.asarray(literal, dtype=promote(dt.float32, *floats), device=device)
