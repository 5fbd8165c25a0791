"""Operations on bits and on truth values."""

from __future__ import annotations

from abstract_api._array.define.elementwise import binary, elementwise, unary
from abstract_api._array.define.op import Op, apply1, apply2
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt

__all__ = [
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
]

_BITS = dt.BOOLEAN | dt.INTEGRAL

BITWISE_AND = binary("bitwise_and", _BITS)


def bitwise_and(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 & x2`."""
    return apply2(BITWISE_AND, x1, x2)


BITWISE_OR = binary("bitwise_or", _BITS)


def bitwise_or(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 | x2`."""
    return apply2(BITWISE_OR, x1, x2)


BITWISE_XOR = binary("bitwise_xor", _BITS)


def bitwise_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 ^ x2`."""
    return apply2(BITWISE_XOR, x1, x2)


BITWISE_INVERT = unary("bitwise_invert", _BITS)


def bitwise_invert(x: Operand, /) -> Tensor:
    """`~x`."""
    return apply1(BITWISE_INVERT, x)


BITWISE_LEFT_SHIFT = binary("bitwise_left_shift", dt.INTEGRAL)


def bitwise_left_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 << x2`. A count that is negative, or the width or more, shifts every bit out."""
    return apply2(BITWISE_LEFT_SHIFT, x1, x2)


BITWISE_RIGHT_SHIFT = binary("bitwise_right_shift", dt.INTEGRAL)


def bitwise_right_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 >> x2`, keeping the sign. Counts out of range shift every bit out."""
    return apply2(BITWISE_RIGHT_SHIFT, x1, x2)


def _logical(name: str, inputs: str, on_bools: Op) -> Op:
    return elementwise(
        name, inputs, lambda *dtypes: ([dt.bool] * len(dtypes), dt.bool), decomposition=on_bools
    )


LOGICAL_AND = _logical("logical_and", "x1 x2", BITWISE_AND)


def logical_and(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether both are non-zero."""
    return apply2(LOGICAL_AND, x1, x2)


LOGICAL_OR = _logical("logical_or", "x1 x2", BITWISE_OR)


def logical_or(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether either is non-zero."""
    return apply2(LOGICAL_OR, x1, x2)


LOGICAL_XOR = _logical("logical_xor", "x1 x2", BITWISE_XOR)


def logical_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether exactly one is non-zero."""
    return apply2(LOGICAL_XOR, x1, x2)


LOGICAL_NOT = _logical("logical_not", "x", BITWISE_INVERT)


def logical_not(x: Operand, /) -> Tensor:
    """Whether `x` is zero."""
    return apply1(LOGICAL_NOT, x)
