"""Copy elision: keeping a small view of an array from forcing a copy of it all at an update.

a = x[0]                        ->    a = copy(x[0])
new = update_slice(x, v, 0)           new = update_slice(x, v, 0), which can now be in place
"""

from __future__ import annotations

from abstract_api._array.conversion import COPY
from abstract_api._array.index.slicing import SLICE
from abstract_api._compiler.ir import Value, byte_size
from abstract_api._compiler.kernels.schedule import KernelCall, Schedule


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
            blocks_update, view = last[part] >= updated_at[whole], Value(part.spec)
            if is_small and blocks_update and (copy := schedule.new_call(COPY, view)):
                step.outputs, copy.outputs = (view,), (part,)
                copy.source = step.source
                steps.append(copy)
    schedule.steps = steps
