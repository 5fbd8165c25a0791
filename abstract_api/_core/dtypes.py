"""The dtypes, and the categories that ops and kernels are declared over."""

from __future__ import annotations

import builtins
from typing import Any, Literal

import numpy as np

from abstract_api._support.locks import cached_property
from abstract_api.errors import DTypeError

Category = Literal[
    "bool", "signed integer", "unsigned integer", "real floating", "complex floating"
]

_BY_NAME: dict[str, DType] = {}


class DType:
    """The type of a tensor's elements. There is one object for each, shared by all backends.

    It equals whatever else names it: `np.float32`, `np.dtype("f4")`, `torch.float32`, "float32".
    """

    name: str
    category: Category
    """Its kind, as `ab.isdtype` names it."""
    bits: int

    def __init__(self, name: str, category: Category, bits: int) -> None:
        self.name = name
        self.category = category
        self.bits = bits
        # NumPy's hash finds it among NumPy's dtypes in a set. bfloat16 would take an import.
        self._hash = hash(name if name == "bfloat16" else np.dtype(name))
        _BY_NAME[name] = self

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy dtype with the same layout."""
        if self.name == "bfloat16":
            import ml_dtypes

            return np.dtype(ml_dtypes.bfloat16)  # type: ignore[no-any-return]
        return np.dtype(self.name)

    def __eq__(self, other: object) -> builtins.bool:
        if type(other) is DType or other is None:
            return self is other
        if isinstance(other, str):
            # NumPy also has codes such as "<f4" and "f4", and aliases such as "double".
            codes = () if self is bfloat16 else (self.numpy.str, self.numpy.str[1:])
            return other in (self.name, *codes) or self == np.sctypeDict.get(other)
        # torch's dtypes, which the core cannot import, print as "torch.float32".
        if type(other).__module__ == "torch":
            return str(other) == f"torch.{self.name}"
        return _named_by(other) is self or NotImplemented

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name  # It is stored as a global, such as `abstract_api.float32`.


bool = DType("bool", "bool", 8)
int8 = DType("int8", "signed integer", 8)
int16 = DType("int16", "signed integer", 16)
int32 = DType("int32", "signed integer", 32)
int64 = DType("int64", "signed integer", 64)
uint8 = DType("uint8", "unsigned integer", 8)
uint16 = DType("uint16", "unsigned integer", 16)
uint32 = DType("uint32", "unsigned integer", 32)
uint64 = DType("uint64", "unsigned integer", 64)
float16 = DType("float16", "real floating", 16)
bfloat16 = DType("bfloat16", "real floating", 16)
float32 = DType("float32", "real floating", 32)
float64 = DType("float64", "real floating", 64)
complex64 = DType("complex64", "complex floating", 64)
complex128 = DType("complex128", "complex floating", 128)

DTypes = frozenset[DType]

BOOLEAN = frozenset([bool])
SIGNED = frozenset([int8, int16, int32, int64])
UNSIGNED = frozenset([uint8, uint16, uint32, uint64])
INTEGRAL = SIGNED | UNSIGNED
HALF = frozenset([float16, bfloat16])
REAL_FLOATING = HALF | {float32, float64}
COMPLEX = frozenset([complex64, complex128])
FLOATING = REAL_FLOATING | COMPLEX
REAL = INTEGRAL | REAL_FLOATING
NUMERIC = REAL | COMPLEX
ORDERED = BOOLEAN | REAL
ALL_DTYPES = BOOLEAN | NUMERIC
WIDE = ALL_DTYPES - HALF
"""What a kernel that computes should take. The library then does 16-bit floats in float32."""
WIDE_REAL_FLOATING = REAL_FLOATING - HALF

_BY_PYTHON_TYPE: dict[object, DType] = {
    builtins.bool: bool,
    int: int64,
    float: float32,
    complex: complex64,
}
_BY_NUMPY = {dtype.numpy: dtype for dtype in ALL_DTYPES - {bfloat16}}


def _named_by(value: object) -> DType | None:
    if isinstance(value, np.dtype):
        return _BY_NUMPY.get(value) or _BY_NAME.get(value.name)
    if isinstance(value, str):
        return _BY_NAME.get(value)
    if not isinstance(value, type):
        return None
    found = _BY_PYTHON_TYPE.get(value)
    if found is None and issubclass(value, np.generic):
        found = _BY_NAME.get(value.__name__)
    # np.longlong has a name of its own, and the types of jax.numpy are not NumPy's.
    if found is None and (
        value in np.sctypeDict.values() or isinstance(vars(value).get("dtype"), np.dtype)
    ):
        found = _named_by(np.dtype(value))
    return found


def as_dtype(value: object) -> DType:
    """The dtype that `value` names: one of ours, its name, a NumPy dtype or a Python type."""
    if isinstance(value, DType):
        return value
    found = _named_by(value)
    if found is None:
        raise DTypeError(f"{value!r} is not a dtype of tensors; those are {', '.join(_BY_NAME)}")
    return found


def in_order(dtypes: DTypes) -> list[DType]:
    """These dtypes in the order in which tables and messages list them."""
    return [dtype for dtype in _BY_NAME.values() if dtype in dtypes]


def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer dtype."""
    if dtype in UNSIGNED:
        return 0, (1 << dtype.bits) - 1
    return -(1 << (dtype.bits - 1)), (1 << (dtype.bits - 1)) - 1


def integer_dtype(bits: int, *, signed: builtins.bool) -> DType:
    """The integer dtype of this width."""
    return _BY_NAME[f"{'' if signed else 'u'}int{bits}"]


def real_dtype(dtype: DType) -> DType:
    """The dtype of the real part of a number of this dtype."""
    return {complex64: float32, complex128: float64}.get(dtype, dtype)
