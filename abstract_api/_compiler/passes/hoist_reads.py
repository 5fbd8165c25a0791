"""Hoisting reads: keeping an array's other readers from forcing a copy when it is updated.

new = update_slice(x, v, 0)     ->    y = sum(x)
y = sum(x)                            new = update_slice(x, v, 0), which can now be in place
"""

from __future__ import annotations

from collections import defaultdict

from abstract_api._array.conversion import CONSTANT
from abstract_api._compiler.ir import Region, Step, Value
from abstract_api._compiler.target import Target
from abstract_api._core.op_record import Effect


def hoist_reads(region: Region, target: Target) -> None:
    """Move each step that reads an array to before the update of it, if its inputs are ready."""
    if not any(map(_is_update, region.steps)):
        return
    made_at: dict[Value, float] = {}
    updated_at: dict[Value, int] = {}
    before: defaultdict[int, list[Step]] = defaultdict(list)
    sources = []
    for i, step in enumerate(region.steps):
        place = i
        if step.op is CONSTANT:  # It costs nothing to have it ready from the start.
            sources.append(step)
            continue
        if _is_update(step):
            updated_at.setdefault(step.inputs[0], i)
        elif step.op.effect is not Effect.ORDERED and not step.signature.functions:
            first = min((updated_at.get(value, i) for value in step.inputs), default=i)
            if all(made_at.get(value, -1) < first for value in step.inputs):
                place = first
        before[place].append(step)
        # A step that was moved counts as lying just before the update.
        made_at.update(dict.fromkeys(step.outputs, i if place == i else place - 0.5))
    region.steps = sources + [step for own, *moved in before.values() for step in (*moved, own)]


def _is_update(step: Step) -> bool:
    return step.op.updates is not None and not step.op.multiple
