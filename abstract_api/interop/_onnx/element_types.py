"""ONNX's element types. One that is narrower than any of our dtypes is held in a wider one."""

from __future__ import annotations

from typing import NamedTuple

from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import DType
from abstract_api.errors import UnsupportedError

NAMES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    8: "string",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    14: "complex64",
    15: "complex128",
    16: "bfloat16",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
    21: "uint4",
    22: "int4",
    23: "float4_e2m1fn",
    24: "float8_e8m0fnu",
    25: "uint2",
    26: "int2",
    27: "float6_e2m3fn",
    28: "float6_e3m2fn",
}
"""By their numbers in a file. The names are those of NumPy and ml_dtypes."""
CODES = {name: code for code, name in NAMES.items()}
OURS = {dtype.name: dtype for dtype in dt.ALL_DTYPES}


class Narrow(NamedTuple):
    """A type that we lack."""

    bits: int
    holder: DType
    """The dtype of the tensors that hold its values, which it does exactly."""


NARROW = {
    **{f"int{bits}": Narrow(bits, dt.int8) for bits in (2, 4)},
    **{f"uint{bits}": Narrow(bits, dt.uint8) for bits in (2, 4)},
    **{name: Narrow(int(name[5]), dt.float32) for name in CODES if "_e" in name},
}


def dtype_of(code: int) -> DType:
    """Our dtype for the number of an element type."""
    name = NAMES.get(code, f"number {code}")
    if name not in OURS:
        raise UnsupportedError(f"tensors cannot have the ONNX type {name}")
    return OURS[name]
