"""A bounded cache that reads as fast as a dict, and keys that compare scalars exactly."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any, TypeVar

import numpy as np

_K = TypeVar("_K")
_V = TypeVar("_V")


class BoundedCache(dict[_K, _V]):
    """A dict that forgets its older half when it is full. Read it as a dict; write with `put`."""

    __slots__ = ("_limit",)

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def put(self, key: _K, value: _V) -> _V:
        """Store `value`, and return it."""
        # Each step is atomic, and threads that interleave them only forget a little more.
        if len(self) >= self._limit:
            for old in list(self)[: self._limit // 2]:
                self.pop(old, None)
        self[key] = value
        return value


def exact_key(value: object) -> Any:
    """A key that tells 1, 1.0 and True apart, and 0.0 from -0.0, and finds NaN equal to itself."""
    if type(value) in (int, str, bool):
        return type(value), value
    if isinstance(value, np.generic):  # The unit of a date or a duration is in its dtype.
        return type(value), value.dtype, value.tobytes()
    if isinstance(value, float | complex):
        return type(value), np.asarray(value).tobytes()
    if isinstance(value, tuple):
        return type(value), tuple(map(exact_key, value))
    if isinstance(value, frozenset):
        return type(value), frozenset(map(exact_key, value))
    if isinstance(value, slice | range):
        return type(value), exact_key((value.start, value.stop, value.step))
    if dataclasses.is_dataclass(value) and type(value).__hash__ not in (None, object.__hash__):
        fields = [
            getattr(value, field.name) for field in dataclasses.fields(value) if field.compare
        ]
        return type(value), value, tuple(exact_key(x) for x in fields if isinstance(x, Hashable))
    return type(value), value
