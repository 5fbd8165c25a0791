"""Derivatives that may be absent at run time, such as one from a branch that was not taken.

Eagerly, an absent derivative is None, and no rule runs on it. A graph has to fill in zeros, and a
zero times an infinite slope is NaN. So such a derivative is a `MaybeZero`, with a flag that says
whether it is present. A rule whose incoming derivatives are all absent has its result masked out.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import TO_DEVICE, widened
from abstract_api._array.define.rules import is_linear, or_zeros
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.op_record import OpRecord
from abstract_api._transforms.base.higher_order import (
    AnyDerivative,
    AnyDerivatives,
    Derivatives,
    MaybeZero,
    Tensors,
)


def plain(derivatives: AnyDerivatives) -> list[Tensor | None]:
    """These derivatives without their flags."""
    return [d.value if isinstance(d, MaybeZero) else d for d in derivatives]


def certain(derivatives: AnyDerivatives) -> list[bool]:
    """Which of these are sure to be present: neither None nor a `MaybeZero`."""
    return [isinstance(d, Tensor) for d in derivatives]


def _any_present(derivatives: AnyDerivatives) -> Tensor | None:
    """A flag for whether any of these is present, or None if no flag is needed."""
    flags = [d.present for d in derivatives if isinstance(d, MaybeZero)]
    # Flags on different devices cannot be combined without moving one.
    if any(certain(derivatives)) or len({flag.device for flag in flags}) != 1:
        return None
    return functools.reduce(xp.logical_or, flags)


def added(a: Tensor | MaybeZero, b: Tensor | MaybeZero) -> Tensor | MaybeZero:
    """The sum of two cotangents of one value, in float32 or wider."""
    if not isinstance(a, MaybeZero):
        return widened(a) + (b.value if isinstance(b, MaybeZero) else b)
    if not isinstance(b, MaybeZero):
        return widened(a.value) + b
    return MaybeZero(widened(a.value) + b.value, a.present | b.present)


def propagate_flags(op: OpRecord, incoming: AnyDerivatives, found: Derivatives) -> AnyDerivatives:
    """What a rule of `op` has `found`, present only if one of the `incoming` derivatives is."""
    # What a collective gives this rank may come from the derivatives of another.
    flag = None if op.collective else _any_present(incoming)
    if flag is None:
        return found
    if op is TO_DEVICE and found[0] is not None:
        flag = flag.to_device(found[0].device)
    return [
        d
        if d is None or d.device is not flag.device
        else MaybeZero(d if is_linear(op) else xp.where(flag, d, 0), flag)
        for d in found
    ]


def filled(
    derivatives: AnyDerivatives, like: Tensors, needed: Sequence[bool], sure: Sequence[bool]
) -> list[AnyDerivative]:
    """The `needed` derivatives with zeros for None, so branches agree. Flagged unless `sure`."""

    def fill(d: AnyDerivative, x: Tensor, is_sure: bool) -> AnyDerivative:
        if isinstance(d, MaybeZero):
            return d.value if is_sure else d
        value = or_zeros(d, x)
        if is_sure:
            return value
        return MaybeZero(value, xp.full((), d is not None, dtype=dt.bool, device=x.device))

    rows = zip(derivatives, like, needed, sure, strict=True)
    return [fill(d, x, is_sure) if is_needed else None for d, x, is_needed, is_sure in rows]


def without_flags(derivatives: AnyDerivatives, sure: Sequence[bool]) -> list[AnyDerivative]:
    """These derivatives, of which the `sure` ones have turned out to need no flag."""
    rows = zip(plain(derivatives), derivatives, sure, strict=True)
    return [value if is_sure else d for value, d, is_sure in rows]


def always_carried(first: AnyDerivatives, step: Callable[[list[bool]], list[bool]]) -> list[bool]:
    """Which carried derivatives are present at every step. `step` gives the next such list."""
    sure = certain(first)
    while (kept := [a and b for a, b in zip(sure, step(sure), strict=False)]) != sure:
        sure = kept
    return sure
