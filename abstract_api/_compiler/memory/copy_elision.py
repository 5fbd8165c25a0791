"""Copy elision: keeping an array's other readers from forcing a copy when it is updated.

new = update_slice(x, v, 0)     ->    y = sum(x)
y = sum(x)                            new = update_slice(x, v, 0), which can now be in place
"""

from __future__ import annotations

from collections import defaultdict

from abstract_api._array.conversion import COPY
from abstract_api._array.index.slicing import SLICE
from abstract_api._compiler.ir import Value, byte_size
from abstract_api._compiler.kernels.schedule import KernelCall, Schedule
from abstract_api._core.op_record import Effect


def hoist_reads(schedule: Schedule) -> None:
    """Move each step that reads an array to before the update of it, if its inputs are ready."""
    if not any(step.is_update for step in schedule.steps):
        return
    made_at: dict[Value, float] = {}
    updated_at: dict[Value, int] = {}
    before: defaultdict[int, list[KernelCall]] = defaultdict(list)
    for i, step in enumerate(schedule.steps):
        place = i
        if step.is_update:
            updated_at.setdefault(step.inputs[0], i)
        elif _is_movable(step):
            first = min((updated_at.get(value, i) for value in step.inputs), default=i)
            if all(made_at.get(value, -1) < first for value in step.inputs):
                place = first
        before[place].append(step)
        made_at.update(dict.fromkeys(step.outputs, i if place == i else place - 0.5))
    schedule.steps = [step for own, *moved in before.values() for step in (*moved, own)]


def _is_movable(step: KernelCall) -> bool:
    return step.op.effect is not Effect.ORDERED and not step.signature.functions


def copy_small_views(schedule: Schedule) -> None:
    """Copy each small slice that is still in use when its array is updated.

    A slice that is returned counts, as a loop or the next call may update the array.
    """
    updates = [(i, step) for i, step in enumerate(schedule.steps) if step.is_update]
    if not updates:
        return
    updated_at = {step.outputs[0]: len(schedule.steps) for _, step in updates}
    updated_at.update((step.inputs[0], i) for i, step in updates)
    last = schedule.last_uses()
    for step in reversed(schedule.steps):
        if step.may_alias:
            end = max((last[value] for value in step.outputs), default=0)
            last.update((value, max(last[value], end)) for value in step.inputs)

    steps: list[KernelCall] = []
    for step in schedule.steps:
        steps.append(step)
        if step.plain_op is SLICE and step.inputs[0] in updated_at:
            (whole,), (part,) = step.inputs, step.outputs
            is_small = 2 * byte_size(part.spec) <= byte_size(whole.spec)
            view = Value(part.spec)
            if (
                is_small
                and last[part] >= updated_at[whole]
                and (copy := schedule.new_call(COPY, view))
            ):
                step.outputs, copy.outputs = (view,), (part,)
                copy.source = step.source
                steps.append(copy)
    schedule.steps = steps
