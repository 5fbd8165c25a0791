"""Which indices a step must have checked, and how early in a region that can be.

A donated array is written only after the last thing that can fail, so checks come first.
"""

from __future__ import annotations

from collections.abc import Sequence

from abstract_api.backend import OPS, Effect, ir

_CHECKED_INDEX = OPS["checked_index"]
_FIRST_INDEX = {OPS["gather"]: 1} | {OPS[f"scatter{kind}"]: 2 for kind in ("", "_add", "_max")}


def ranges_of(step: ir.Step) -> list[tuple[ir.Value, int, bool]]:
    """The step's indices, each with the size of its axis and whether it may be negative."""
    if step.op is _CHECKED_INDEX:
        return [(step.inputs[0], step.params["size"], False)]
    if step.op not in _FIRST_INDEX:
        return []
    pairs = zip(step.inputs[_FIRST_INDEX[step.op] :], step.inputs[0].shape, strict=False)
    return [(index, size, True) for index, size in pairs]


def early_checks(steps: Sequence[ir.Step]) -> list[ir.Step]:
    """The steps whose indices can be checked before any update, print or control flow."""
    found, late = [], set[ir.Value]()
    for step in steps:
        indices = [index for index, _, _ in ranges_of(step)]
        if step.op.regions or step.op.effect is Effect.ORDERED or not late.isdisjoint(indices):
            break
        if indices:
            found.append(step)
        if step.op.updates or not late.isdisjoint(step.inputs):
            late.update(step.outputs)
    return found


def indices_first(
    steps: Sequence[ir.Step], checks: Sequence[ir.Step]
) -> tuple[list[ir.Step], list[ir.Step]]:
    """The steps that the indices of `checks` depend on, and the others."""
    needed = {index for step in checks for index, _, _ in ranges_of(step)}
    first, rest = [], []
    for step in reversed(steps):
        if needed.isdisjoint(step.outputs):
            rest.append(step)
        else:
            first.append(step)
            needed.update(step.inputs)
    return first[::-1], rest[::-1]
