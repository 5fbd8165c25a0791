"""Derivatives that a branch or a step may not have given.

Python's control flow gives no derivative along a path that was not taken. A graph has to fill in
zeros, and a zero times an infinite slope is NaN. So such zeros carry a flag, by which each rule
that gets nothing else throws its result away.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.rules import is_linear, or_zeros
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.op_record import OpRecord
from abstract_api._transforms.base.higher_order import (
    AnyDerivative,
    AnyDerivatives,
    Conditional,
    Derivatives,
    Tensors,
)


def plain(derivatives: AnyDerivatives) -> list[Tensor | None]:
    """These derivatives without their flags."""
    return [d.value if isinstance(d, Conditional) else d for d in derivatives]


def certain(derivatives: AnyDerivatives) -> list[bool]:
    """Which of these are known to be there."""
    return [isinstance(d, Tensor) for d in derivatives]


def _any_given(derivatives: AnyDerivatives) -> Tensor | None:
    """Whether any of these was given, or None if that is known already."""
    flags = [d.given for d in derivatives if isinstance(d, Conditional)]
    # Between devices, a flag would have to be moved.
    if any(certain(derivatives)) or len({flag.device for flag in flags}) != 1:
        return None
    return functools.reduce(xp.logical_or, flags)


def added(a: Tensor | Conditional, b: Tensor | Conditional) -> Tensor | Conditional:
    """The sum of two cotangents of one value, in float32 or wider."""
    if not isinstance(a, Conditional):
        return widened(a) + (b.value if isinstance(b, Conditional) else b)
    if not isinstance(b, Conditional):
        return widened(a.value) + b
    return Conditional(widened(a.value) + b.value, a.given | b.given)


def through(op: OpRecord, incoming: AnyDerivatives, found: Derivatives) -> AnyDerivatives:
    """What a rule of `op` has `found`, given only if one of the `incoming` derivatives was."""
    # What a collective gives this rank may come from the derivatives of another.
    given = None if op.collective else _any_given(incoming)
    if given is None:
        return found
    return [
        d
        if d is None or d.device is not given.device
        else Conditional(d if is_linear(op) else xp.where(given, d, 0), given)
        for d in found
    ]


def filled(
    derivatives: AnyDerivatives, like: Tensors, needed: Sequence[bool], sure: Sequence[bool]
) -> list[AnyDerivative]:
    """The `needed` derivatives in a form that branches or steps share: flagged unless `sure`."""

    def fill(d: AnyDerivative, x: Tensor, is_sure: bool) -> AnyDerivative:
        if isinstance(d, Conditional):
            return d.value if is_sure else d
        value = or_zeros(d, x)
        if is_sure:
            return value
        return Conditional(value, xp.full((), d is not None, dtype=dt.bool, device=x.device))

    rows = zip(derivatives, like, needed, sure, strict=True)
    return [fill(d, x, is_sure) if is_needed else None for d, x, is_needed, is_sure in rows]


def without_flags(derivatives: AnyDerivatives, sure: Sequence[bool]) -> list[AnyDerivative]:
    """These derivatives, of which the `sure` ones have turned out to need no flag."""
    rows = zip(plain(derivatives), derivatives, sure, strict=True)
    return [value if is_sure else d for value, d, is_sure in rows]


def at_every_step(first: AnyDerivatives, step: Callable[[list[bool]], list[bool]]) -> list[bool]:
    """Which carried derivatives are always there, if `step` says which it is sure to hand on."""
    sure = certain(first)
    while (kept := [a and b for a, b in zip(sure, step(sure), strict=False)]) != sure:
        sure = kept
    return sure
