"""Attributes, sizes and static leaves as JSON. A value is stored by its type, whatever its op."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from abstract_api import Dim
from abstract_api.backend import AbstractFunction, DType, HostArray, dtypes
from abstract_api.backend.tracing import Expression, complexity
from abstract_api.errors import FormatError
from abstract_api.rtti import isa
from abstract_graph._files import limits
from abstract_graph._files.schema import brief, entry, tagged, typed, within


class Encoder:
    """Turns values into JSON. Arrays and dimensions go into tables, each once."""

    def __init__(self) -> None:
        self.arrays: list[HostArray] = []
        self.dims: list[Any] = []
        self._array_numbers: dict[int, int] = {}
        self._dim_numbers: dict[Dim, int] = {}

    def encode(
        self, value: Any, function: Callable[[Any], int] | None = None, depth: int = 0
    ) -> Any:
        """`value` as JSON. Where functions may occur, `function` gives their numbers."""
        limits.check(depth, limits.JSON_DEPTH, "the nesting of a value")
        kind = type(value)
        if value is None or kind is bool or kind is str:
            return value
        if kind is int:
            return _checked_int(value)
        if kind is float:
            return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
        if kind is tuple:
            return [self.encode(item, function, depth + 1) for item in value]
        if kind is complex:
            return {"complex": self.encode((value.real, value.imag))}
        if kind is slice:
            return {"slice": self.encode((value.start, value.stop, value.step), None, depth)}
        if value is Ellipsis:
            return {"ellipsis": None}
        if kind is bytes:
            return {"bytes": value.hex()}
        if kind is DType:
            return {"dtype": value.name}
        if kind is Dim:
            return {"dim": self._dim(value)}
        if kind is np.ndarray:
            return {"array": self._array(value)}
        if isinstance(value, np.generic):
            return {"scalar": self._array(np.asarray(value))}
        if function and isa(value, AbstractFunction):
            return {"function": function(value)}
        raise FormatError(
            f"{brief(value)} is a {kind.__name__}, which cannot be stored without code"
        )

    def _array(self, array: HostArray) -> int:
        native = array.astype(dtypes.as_dtype(array.dtype).numpy, copy=False)
        if id(native) not in self._array_numbers:
            self._array_numbers[id(native)] = len(self.arrays)
            self.arrays.append(native)
        return self._array_numbers[id(native)]

    def _dim(self, dim: Dim) -> int:
        numbers = self._dim_numbers
        pending = [dim]
        while pending:
            if pending[-1] in numbers:
                pending.pop()
                continue
            kind, operands = Expression.of(pending[-1])
            sizes = [x for _, factors in operands for x in factors] if kind == "sum" else operands
            missing = [size for size in sizes if isinstance(size, Dim) and size not in numbers]
            if missing:
                pending += reversed(missing)
                continue
            numbers[pending.pop()] = len(self.dims)
            self.dims.append({kind: self.encode(operands)})
        return numbers[dim]


class Decoder:
    """Turns JSON back into values."""

    def __init__(self, arrays: Sequence[HostArray], dims: Sequence[Any]) -> None:
        self.functions: list[AbstractFunction] = []
        self._arrays = arrays
        self._dims: list[int | Dim] = []
        for number, raw in enumerate(dims):
            with within(f"dimension {number}"):
                self._dims.append(checked_size(self._expression(raw).evaluate()))

    def decode(self, raw: Any) -> Any:
        """The value that `raw` stands for."""
        kind = type(raw)
        if kind is list:
            return tuple([self.decode(item) for item in raw])
        if kind is not dict:
            return _checked_int(raw) if kind is int else raw
        match tagged(raw, "a value"):
            case "array", number:
                return entry(self._arrays, number, "the array")
            case "scalar", number if entry(self._arrays, number, "the array").ndim == 0:
                return self._arrays[number][()]
            case "dim", number:
                return entry(self._dims, number, "the dimension")
            case "function", number:
                return entry(self.functions, number, "the function")
            case "dtype", str(name):
                return dtypes.as_dtype(name)
            case "float", str(bits) if len(bits) == 16 == 2 * len(bytes.fromhex(bits)):
                return struct.unpack(">d", bytes.fromhex(bits))[0]
            case "complex", [_, _] as parts:
                real, imag = self.decode(parts)
                if type(real) is type(imag) is float:
                    return complex(real, imag)
            case "slice", [_, _, _] as parts:
                return slice(*self.decode(parts))
            case "ellipsis", None:
                return Ellipsis
            case "bytes", str(digits):
                return bytes.fromhex(digits)
        raise FormatError(f"{brief(raw)} is not a value")

    def size(self, raw: Any) -> Any:
        """The int or the dimension that `raw` stands for."""
        size = self.decode(raw)
        if type(size) not in (int, Dim):
            raise FormatError(f"{brief(raw)} is not a size")
        return size

    def _expression(self, raw: Any) -> Expression:
        match tagged(raw, "a dimension"):
            case ("symbol" | "fresh") as kind, [str(text)] if text:
                return Expression(kind, (text,))
            case ("//" | "%" | "min" | "max") as kind, [a, b]:
                return Expression(kind, (self.size(a), self.size(b)))
            case "sum", list(terms):
                products = tuple(map(self._term, terms))
                # The factors may be sums themselves, so this is known before they are multiplied.
                count = sum(math.prod(complexity(x).terms for x in xs) for _, xs in products)
                limits.check(count, limits.DIM_TERMS, "the number of terms of a size")
                return Expression("sum", products)
        raise FormatError(f"{brief(raw)} is not a dimension")

    def _term(self, raw: Any) -> tuple[int, tuple[Any, ...]]:
        match raw:
            case [scale, list(factors)]:
                sizes = tuple(map(self.size, factors))
                degree = sum(max(complexity(size).degree, 1) for size in sizes)
                limits.check(degree, limits.DIM_DEGREE, "the degree of a size")
                return _checked_int(typed(scale, int, "a coefficient")), sizes
        raise FormatError(f"{brief(raw)} is not a term")


def checked_size(size: Any) -> Any:
    """`size`, which must be within the limits."""
    terms, degree, depth, bits = complexity(size)
    limits.check(terms, limits.DIM_TERMS, "the number of terms of a size")
    limits.check(degree, limits.DIM_DEGREE, "the degree of a size")
    limits.check(depth, limits.DIM_DEPTH, "the nesting of a size")
    limits.check(bits, limits.INTEGER_BITS, "the number of bits of an integer")
    return size


def _checked_int(value: int) -> int:
    limits.check(value.bit_length(), limits.INTEGER_BITS, "the number of bits of an integer")
    return value
