"""The op that derivatives do not pass through."""

from __future__ import annotations

from typing import Any

from abstract_api._array.define.elementwise import unary
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.hidden_arrays import map_arrays

__all__ = ["stop_gradient"]

STOP_GRADIENT = unary(
    "stop_gradient",
    dt.ALL_DTYPES,
    None,
    may_alias=True,
    decomposition=lambda x: x,
    needs_no_kernel=True,
    widens=False,
)


def stop_gradient(x: Any, /) -> Any:
    """The same values, which derivatives treat as constants. `x` is a tensor or a tree."""
    if isinstance(x, Tensor):
        return STOP_GRADIENT(x)
    return map_arrays(
        "stop_gradient", STOP_GRADIENT, x, lambda leaf: isinstance(leaf, Tensor), _is_transformed
    )


def _is_transformed(x: Tensor) -> bool:
    return x.handle.context is not x.device
