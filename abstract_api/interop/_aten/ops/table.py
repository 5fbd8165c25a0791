"""The table of ops, by their full names, such as "aten.add.Tensor"."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from abstract_api._array.tensor import Tensor

_F = TypeVar("_F", bound=Callable[..., Any])
NextKey: TypeAlias = Callable[[], Tensor]
"""Gives a fresh random key, or raises if the caller of the model gave none."""

OPS: dict[str, Callable[..., Any]] = {}
RANDOM: set[Callable[..., Any]] = set()
"""The functions that take the keyword `next_key`."""


def aten(names: str, *, random: bool = False) -> Callable[[_F], _F]:
    """Register a function for these overloads. A bare name is the overload "default"."""

    def register(f: _F) -> _F:
        for name in names.split():
            OPS[f"aten.{name}" if "." in name else f"aten.{name}.default"] = f
        if random:
            RANDOM.add(f)
        return f

    return register
