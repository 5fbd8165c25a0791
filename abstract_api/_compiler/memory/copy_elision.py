"""Reading an array before it is updated, so that the update needs no copy of it."""

from __future__ import annotations

from collections import defaultdict

from abstract_api._compiler.kernels.schedule import UPDATES, Code, Step, Value
from abstract_api.backend import Effect


def hoist_reads(code: Code) -> None:
    """Move each step that reads an array to before the update of it, if its inputs are ready."""
    if not any(step.type in UPDATES for step in code.steps):
        return
    made_at: dict[Value, float] = {}
    updated_at: dict[Value, int] = {}
    before: defaultdict[int, list[Step]] = defaultdict(list)
    for i, step in enumerate(code.steps):
        place = i
        if step.type in UPDATES:
            updated_at.setdefault(step.inputs[0], i)
        elif _is_movable(step):
            first = min((updated_at.get(value, i) for value in step.inputs), default=i)
            if all(made_at.get(value, -1) < first for value in step.inputs):
                place = first
        before[place].append(step)
        made_at.update(dict.fromkeys(step.outputs, i if place == i else place - 0.5))
    code.steps = [step for own, *moved in before.values() for step in (*moved, own)]


def _is_movable(step: Step) -> bool:
    return step.signature.op.effect is not Effect.ORDERED and not step.signature.functions
