"""The op that derivatives do not pass through."""

from __future__ import annotations

from typing import Any

from abstract_api import tree
from abstract_api._array.elementwise import unary
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt

__all__ = ["stop_gradient"]

STOP_GRADIENT = unary(
    "stop_gradient", dt.ALL_DTYPES, None, may_alias=True, decomposition=lambda x: x, widens=False
)


def stop_gradient(x: Any, /) -> Any:
    """The same values, which derivatives treat as constants. `x` is a tensor or a tree."""
    if isinstance(x, Tensor):
        return STOP_GRADIENT(x)
    return tree.map(lambda leaf: STOP_GRADIENT(leaf) if isinstance(leaf, Tensor) else leaf, x)
