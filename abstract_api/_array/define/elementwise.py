"""How elementwise ops are defined: they broadcast, and one derivative per input serves each."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from abstract_api._array.define.inference import DTypeRule, promoting
from abstract_api._array.define.op import Op, apply1, define
from abstract_api._array.define.rules import ForwardStep, broadcasting, summed
from abstract_api._array.tensor import Tensor
from abstract_api._core.attributes import Attrs
from abstract_api._core.dims import same
from abstract_api._core.dtypes import DType, DTypes
from abstract_api._core.shapes import Shape, broadcast, stretches

Derivative = Callable[..., Tensor] | None
"""`derivative(g, y, *inputs)` is `g` times the output's derivative by one input. None is zero."""


def elementwise(
    name: str, inputs: str, dtype: DTypeRule, *derivatives: Derivative, **record: Any
) -> Op:
    """Define an op that broadcasts its inputs.

    The derivatives serve in both directions, unless `record` has a `jvp` for complex numbers.
    """

    def vjp(step: ForwardStep, g: Tensor) -> list[Tensor | None]:
        _, inputs, (y,), wanted = step
        cotangents: list[Tensor | None] = [None] * len(inputs)
        for i, derivative in enumerate(derivatives):
            if wanted[i] and derivative is not None:
                cotangents[i] = sum_to(derivative(g, y, *inputs), inputs[i])
        return cotangents

    if any(derivatives):
        rounds = not record.get("linear")
        record = {"vjp": vjp, "jvp": summed(*derivatives), "wide_rules": rounds, **record}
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
    spec = g.spec
    if spec is x.spec and spec.shape is not None:
        return g
    for attrs in _sums(g.shape, x.shape):
        g = apply1(reductions.SUM, g, attrs)
    return g


@functools.lru_cache(1024)
def _sums(wide: Shape, narrow: Shape) -> list[Attrs]:
    """The attributes of the sums that lead from one shape to the other."""
    added = len(wide) - len(narrow)
    stretched = [
        i for i, n in enumerate(narrow, added) if stretches(n, wide[i]) and not same(wide[i], 1)
    ]
    sums = [(stretched, True), (range(added), False)]
    return [reductions.SUM.bind({"axis": axis, "keepdims": keep}) for axis, keep in sums if axis]


# The reductions are defined with other ops, and are needed here only when a rule runs.
from abstract_api._array.reduce import reductions  # noqa: E402
