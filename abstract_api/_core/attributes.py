"""The types of op attributes, and checked sets of their values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from abstract_api._core.dims import Dim
from abstract_api._core.dtypes import as_dtype
from abstract_api._core.host import host_array, read_only
from abstract_api._core.promotion import scalar_dtype
from abstract_api._support.cache import exact_key

REQUIRED: Any = object()


@dataclass(frozen=True, slots=True)
class AttrType:
    """The type of an attribute.

    `convert` gives the canonical form of a value, or raises TypeError. `key` gives what caches
    compare, where the value itself will not do. Values that are not `cacheable` are too large to
    keep alive.
    """

    description: str
    convert: Callable[[Any], Any]
    key: Callable[[Any], Hashable] | None = None
    cacheable: bool = True
    default: Any = REQUIRED

    def optional(self, default: object = None) -> AttrType:
        """This type, for an attribute that may be left out. A default of None also admits None."""
        return replace(self, default=default)

    def list(self) -> AttrType:
        """The type of a list of these. The canonical form is a tuple."""
        convert, key = self.convert, self.key

        def convert_each(values: object) -> tuple[Any, ...]:
            if not isinstance(values, tuple | list | range):
                raise TypeError
            return tuple(map(convert, values))

        description = f"a list, each item {self.description}"
        key_of_each = None if key is None else lambda values: tuple(map(key, values))
        return AttrType(description, convert_each, key_of_each, self.cacheable)


class Attrs(dict[str, Any]):
    """The checked attributes of one use of an op. Equal `key`s mean equal values, bit for bit."""

    __slots__ = ("key",)
    key: Hashable | None


def _int(value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool):
        raise TypeError
    return operator.index(value)


def _size(value: Any) -> int | Dim:
    return value if type(value) is int or isinstance(value, Dim) else _int(value)


def _float(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError
    return float(value)


def _bool(value: object) -> bool:
    if value is True or value is False:
        return value
    if not isinstance(value, np.bool_):
        raise TypeError
    return bool(value)


def _string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _scalar(value: object) -> object:
    scalar_dtype(type(value))
    return value.item() if isinstance(value, np.generic) else value


def _one_or_many(convert: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    def convert_all(value: Any) -> tuple[Any, ...]:
        if isinstance(value, (tuple, list, range)) or getattr(value, "ndim", 0) == 1:
            return tuple(map(convert, value))
        return (convert(value),)

    return convert_all


INT = AttrType("an int", _int)
FLOAT = AttrType("a float", _float, exact_key)
BOOL = AttrType("a bool", _bool)
STRING = AttrType("a string", _string)
DTYPE = AttrType("a dtype", as_dtype)
SHAPE = AttrType("a shape", _one_or_many(_size))
TENSOR = AttrType("a tensor", lambda value: read_only(host_array(value).copy()), cacheable=False)
SIZE = AttrType("an int", _size)
AXES = AttrType("an int or a list of ints", _one_or_many(_int))
SCALAR = AttrType("a number", _scalar, exact_key)
