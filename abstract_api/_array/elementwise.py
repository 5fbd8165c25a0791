"""How elementwise ops are defined: they broadcast, and one derivative per input serves each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.op import DTypeRule, Op, define, promoting
from abstract_api._array.rules import (
    Step,
    broadcasting,
    summed,
)
from abstract_api._array.tensor import Tensor
from abstract_api._core.dims import same
from abstract_api._core.dtypes import DType, DTypes
from abstract_api._core.shapes import broadcast, stretches

Derivative = Callable[..., Tensor] | None
"""`derivative(g, y, *inputs)` is `g` times the output's derivative by one input. None is zero."""


def elementwise(
    name: str, inputs: str, dtype: DTypeRule, *derivatives: Derivative, **record: Any
) -> Op:
    """Define an op that broadcasts its inputs.

    The derivatives serve in both directions, unless `record` has a `jvp` for complex numbers.
    """

    def vjp(step: Step, g: Tensor) -> list[Tensor | None]:
        return [
            sum_to(derivative(g, step.outputs[0], *step.inputs), x)
            if wanted and derivative
            else None
            for derivative, x, wanted in zip(derivatives, step.inputs, step.wanted, strict=True)
        ]

    if any(derivatives):
        record = {"vjp": vjp, "jvp": summed(*derivatives), **record}
    return define(
        name,
        inputs,
        dtype=dtype,
        shape=lambda *specs: broadcast(*(spec.shape for spec in specs)),
        batch=broadcasting(),
        elementwise=True,
        differentiable=not derivatives or any(derivatives),
        **record,
    )


def unary(
    name: str, dtypes: DTypes, *derivative: Derivative, result: DType | None = None, **record: Any
) -> Op:
    """Define an elementwise op of one input."""
    return elementwise(name, "x", promoting(dtypes, result), *derivative, **record)


def binary(
    name: str, dtypes: DTypes, *derivatives: Derivative, result: DType | None = None, **record: Any
) -> Op:
    """Define an elementwise op of two inputs."""
    return elementwise(name, "x1 x2", promoting(dtypes, result), *derivatives, **record)


def sum_to(g: Tensor, x: Tensor) -> Tensor:
    """Undo the broadcasting of `x`, by summing `g` over the axes that were added or stretched."""
    if g._handle.spec is x._handle.spec and g._handle.spec.shape is not None:
        return g
    added = g.ndim - x.ndim
    stretched = [
        i
        for i, n in enumerate(x.shape, added)
        if stretches(n, g.shape[i]) and not same(g.shape[i], 1)
    ]
    if stretched:
        g = xp.sum(g, axis=stretched, keepdims=True)
    return xp.sum(g, axis=range(added)) if added else g
