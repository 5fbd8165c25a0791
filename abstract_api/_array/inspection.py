"""Questions about dtypes, devices and the namespace itself."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from abstract_api._array.tensor import Device, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.default_float import default_float
from abstract_api._core.dtypes import DType, DTypes, as_dtype
from abstract_api._core.interfaces import AbstractContext
from abstract_api._core.promotion import SCALAR_TYPES, kind_rank, promote, promote_with_scalars
from abstract_api._core.specs import MAX_RANK
from abstract_api._dispatch.immediate import ImmediateContext
from abstract_api._dispatch.scope import as_device, placement
from abstract_api._plugins.registry import all_contexts
from abstract_api._support.public_paths import pickled
from abstract_api._support.suggest import suggest
from abstract_api.errors import ArgumentError, DTypeError
from abstract_api.rtti import dyn_cast, isa

__all__ = ["can_cast", "finfo", "iinfo", "isdtype", "result_type"]

API_VERSION = "2025.12"
_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", API_VERSION)
_KINDS = {
    "bool": dt.BOOLEAN,
    "signed integer": dt.SIGNED,
    "unsigned integer": dt.UNSIGNED,
    "integral": dt.INTEGRAL,
    "real floating": dt.REAL_FLOATING,
    "complex floating": dt.COMPLEX,
    "numeric": dt.NUMERIC,
}
Kind = DType | str | tuple[DType | str, ...]


def namespace_for(version: str | None) -> ModuleType:
    """The module that `x.__array_namespace__` returns."""
    if version is not None and version not in _VERSIONS:
        raise ArgumentError(f"the Array API versions are {', '.join(_VERSIONS)}, not {version!r}")
    return sys.modules["abstract_api"]


def _dtype_of(value: object) -> DType:
    return as_dtype(value.dtype if isinstance(value, Tensor | np.ndarray | np.generic) else value)


def _of_kind(kind: Kind) -> DTypes:
    if isinstance(kind, tuple | list):
        return frozenset().union(*map(_of_kind, kind))
    if not isinstance(kind, str):
        return frozenset([as_dtype(kind)])
    if kind not in _KINDS:
        raise ArgumentError(f"there is no kind of dtype named {kind!r}. {suggest(kind, _KINDS)}")
    return _KINDS[kind]


def isdtype(dtype: DType, kind: Kind) -> bool:
    """Whether `dtype` is of a kind such as "integral", is a given dtype, or is one of several."""
    return as_dtype(dtype) in _of_kind(kind)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype in which these tensors, dtypes and scalars meet."""
    if not arrays_and_dtypes:
        raise ArgumentError("result_type: takes at least one argument")
    return promote_with_scalars(
        [_dtype_of(value) for value in arrays_and_dtypes if not isinstance(value, SCALAR_TYPES)],
        [type(value) for value in arrays_and_dtypes if isinstance(value, SCALAR_TYPES)],
    )


def can_cast(from_: DType | Tensor, to: DType, /) -> bool:
    """Whether the standard's promotion leads from one dtype to the other, which loses nothing."""
    source, target = _dtype_of(from_), as_dtype(to)
    if kind_rank(source) != kind_rank(target) and not {source, target} <= dt.FLOATING:
        return False
    try:
        return promote(source, target) is target
    except DTypeError:
        return False


@pickled
@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@pickled
@dataclass(frozen=True)
class IntegerInfo:
    bits: int
    min: int
    max: int
    dtype: DType


def finfo(type: DType | Tensor, /) -> FloatInfo:
    """The limits of a floating dtype, or of each part of a complex one."""
    dtype = dt.real_dtype(_dtype_of(type))
    if dtype not in dt.REAL_FLOATING:
        raise DTypeError(f"finfo: takes a floating dtype, not {dtype}")
    fraction = {dt.float16: 10, dt.bfloat16: 7, dt.float32: 23, dt.float64: 52}[dtype]
    eps, bias = 2.0**-fraction, 2 ** (dtype.bits - fraction - 2) - 1
    largest = (2 - eps) * 2.0**bias
    return FloatInfo(dtype.bits, eps, largest, -largest, 2.0 ** (1 - bias), dtype)


def iinfo(type: DType | Tensor, /) -> IntegerInfo:
    """The limits of an integer dtype."""
    dtype = _dtype_of(type)
    if dtype not in dt.INTEGRAL:
        raise DTypeError(f"iinfo: takes an integer dtype, not {dtype}")
    return IntegerInfo(dtype.bits, *dt.integer_range(dtype), dtype)


@pickled
class NamespaceInfo:
    """The standard's inspection functions."""

    def capabilities(self) -> dict[str, Any]:
        """What eager code can do. Shapes that depend on data cannot be traced."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> AbstractContext:
        """The current placement."""
        return placement()

    def default_dtypes(self, *, device: Device = None) -> dict[str, DType]:
        """The same on every device."""
        as_device(device)
        return {
            "real floating": default_float(),
            "complex floating": promote(default_float(), dt.complex64),
            "integral": dt.int64,
            "indexing": dt.int64,
        }

    def dtypes(self, *, device: Device = None, kind: Kind | None = None) -> dict[str, DType]:
        """The standard's dtypes that a device supports. 16-bit floats are not in the standard."""
        eager = dyn_cast(as_device(device), ImmediateContext)
        supported = (eager.dtypes if eager else dt.ALL_DTYPES) - dt.HALF
        wanted = supported if kind is None else supported & _of_kind(kind)
        return {dtype.name: dtype for dtype in dt.in_order(wanted)}

    def devices(self) -> tuple[AbstractContext, ...]:
        """Every eager context. This starts every installed backend."""
        return tuple(context for context in all_contexts() if isa(context, ImmediateContext))
