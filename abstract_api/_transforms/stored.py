"""Tensors that a jitted function stores outside itself, as `self.mask = ab.tril(...)` does.

They are traced values, of no use once the trace is over. So they become outputs of the graph too,
and are given their values when it has run.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from abstract_api._array.tensor import Tensor
from abstract_api._transforms.guards.origins import INERT


class Stored(NamedTuple):
    """The result of a call that stored tensors, and their values."""

    result: Any
    values: list[Tensor]


def tensors_in(roots: Iterable[object]) -> list[Tensor]:
    """The tensors that these objects hold, at any depth."""
    pending = list(roots)
    seen: dict[int, object] = {}
    for value in pending:
        if id(value) not in seen:
            seen[id(value)] = value
            if type(value) is FunctionType:
                pending += value.__closure__, value.__defaults__
            elif not issubclass(type(value), (Tensor, type, ModuleType, *INERT)):
                pending += gc.get_referents(value)
    return [value for value in seen.values() if issubclass(type(value), Tensor)]  # type: ignore[misc]


def fill_in(tensors: Sequence[Tensor], stored: Stored) -> Any:
    """Give the stored tensors their values, and return the result."""
    for tensor, value in zip(tensors, stored.values, strict=True):
        tensor._handle = value.handle
    return stored.result
