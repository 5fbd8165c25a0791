"""The ops that transforms treat specially: calling a function, and stopping a gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from abstract_api import tree
from abstract_api._array.elementwise import unary
from abstract_api._array.op import define, wrap
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import DType
from abstract_api._core.interfaces import FUNCTION, AbstractFunction
from abstract_api._core.op import Effect
from abstract_api._core.specs import TensorSpec
from abstract_api.errors import ArgumentError

__all__ = ["stop_gradient"]


def _call_dtypes(*dtypes: DType, function: AbstractFunction) -> tuple[Sequence[DType], list[DType]]:
    count = len(function.input_specs)
    if len(dtypes) != count:
        raise ArgumentError(f"takes {count} input{'s' * (count != 1)}, but got {len(dtypes)}")
    return dtypes, [spec.dtype for spec in function.output_specs]


def _call_shapes(*specs: TensorSpec, function: AbstractFunction) -> list[Any]:
    return [spec.shape for spec in function.infer(specs)]


def _inline(*inputs: Tensor, function: AbstractFunction) -> list[Tensor]:
    return list(map(wrap, function.inline(tuple(x.handle for x in inputs))))


CALL = define(
    "call",
    "*inputs",
    attrs={"function": FUNCTION},
    dtype=_call_dtypes,
    shape=_call_shapes,
    rankless=_call_shapes,
    multiple=True,
    effect=Effect.MAY_RAISE,
    decomposition=_inline,
    widens=False,
)

STOP_GRADIENT = unary(
    "stop_gradient", dt.ALL_DTYPES, None, may_alias=True, decomposition=lambda x: x, widens=False
)


def stop_gradient(x: Any, /) -> Any:
    """The same values, which `grad` treats as constants. `x` is a tensor or a tree of them."""
    if isinstance(x, Tensor):
        return STOP_GRADIENT(x)
    return tree.map(lambda leaf: STOP_GRADIENT(leaf) if isinstance(leaf, Tensor) else leaf, x)
