"""A step of Adam for many parameters as one op, so that a GPU can take it in one launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from abstract_api._array import namespace as xp
from abstract_api._array.define.inference import promoting_each, same_shape
from abstract_api._array.define.op import define
from abstract_api._array.math.arithmetic import ADD_PRODUCT
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import BOOL, FLOAT
from abstract_api._core.dtypes import DType
from abstract_api._core.shapes import Shape
from abstract_api._core.specs import TensorSpec
from abstract_api.errors import ArgumentError, ShapeError

_T = TypeVar("_T")


def _by_parameter(values: Sequence[_T]) -> list[Sequence[_T]]:
    if not values or len(values) % 4:
        raise ArgumentError("takes each parameter with its gradient, mean and mean square")
    return [values[i : i + 4] for i in range(0, len(values), 4)]


def _dtypes(*dtypes: DType, **_: Any) -> Any:
    return promoting_each(dt.REAL_FLOATING, 3 * len(_by_parameter(dtypes[2:])))(*dtypes)


def _shapes(rate: TensorSpec, count: TensorSpec, *specs: TensorSpec, **_: Any) -> list[Shape]:
    if rate.shape or count.shape:
        raise ShapeError(f"the rate and the count are scalars, not {rate} and {count}")
    return [same_shape(p, other) for p, *others in _by_parameter(specs) for other in others]


def _adam(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
    decoupled: bool,
) -> list[Tensor]:
    # 1 - beta**count, which as written would lose most of float32's digits in the first steps.
    c1, c2 = (-xp.expm1(count * (math.log(b) if b else -math.inf)) for b in (beta1, beta2))
    # Both corrections go into the scalars, which saves passes over each parameter.
    root = xp.sqrt(c2)
    step, floor, shrinkage = -rate * root / c1, eps * root, 1 - rate * decay
    results: list[Tensor] = []
    for p, g, mean, mean_square in _by_parameter(tensors):
        if decay and decoupled:
            p = p * shrinkage
        elif decay:
            g = ADD_PRODUCT(g, p, decay)
        mean = ADD_PRODUCT(beta1 * mean, g, 1 - beta1)
        mean_square = ADD_PRODUCT(beta2 * mean_square, (1 - beta2) * g, g)
        results += ADD_PRODUCT(p, mean / (xp.sqrt(mean_square) + floor), step), mean, mean_square
    return results


ADAM = define(
    "adam",
    "rate count *tensors",
    attrs={"beta1": FLOAT, "beta2": FLOAT, "eps": FLOAT, "decay": FLOAT, "decoupled": BOOL},
    dtype=_dtypes,
    shape=_shapes,
    multiple=True,
    updates=lambda count: [i for i in range(2, count) if i % 4 != 3],
    decomposition=_adam,
)
"""`tensors` has each parameter, its gradient, its mean and its mean square, in turn.

The results are the new parameter, mean and mean square of each. `count` numbers the step from 1.
"""
