"""Checks for hyperparameters."""

from __future__ import annotations

import math
from numbers import Integral, Real

import numpy as np

from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api.errors import ArgumentError


def checked_number(name: str, argument: str, value: object, below: float = math.inf) -> float:
    """An argument of the function `name` that must be at least 0 and less than `below`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < below:
        limit = "finite" if below == math.inf else f"below {below}"
        raise ArgumentError(
            f"optim.{name}: `{argument}` must be a number, at least 0 and {limit}, "
            f"not {value!r:.80}"
        )
    return float(value)


def checked_scalar(name: str, argument: str, value: object) -> float | Tensor:
    """Likewise, where a tensor will do. Its value is not read."""
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value.item()
    if not isinstance(value, Tensor):
        return checked_number(name, argument, value)
    if value.ndim or value.dtype not in dt.REAL:
        raise ArgumentError(f"optim.{name}: `{argument}` must be a real scalar, not {value.spec}")
    return value


def checked_steps(name: str, argument: str, value: object, least: int = 1) -> int:
    """A count of steps."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ArgumentError(
            f"optim.{name}: `{argument}` must be an int of {least} or more, not {value!r:.80}"
        )
    return int(value)
