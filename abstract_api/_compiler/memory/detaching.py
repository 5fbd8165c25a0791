"""Copying a small view, so that it does not force a copy of the large array that it looks into."""

from __future__ import annotations

from abstract_api._compiler.kernels.schedule import UPDATES, Code, Step, Value, byte_size


def detach_views(code: Code) -> None:
    """Copy each small slice that is still in use when its array is updated.

    A slice that is returned counts, as a loop or the next call may update the array.
    """
    updates = [(i, step) for i, step in enumerate(code.steps) if step.type in UPDATES]
    if not updates:
        return
    updated_at = {step.outputs[0]: len(code.steps) for _, step in updates}
    updated_at.update((step.inputs[0], i) for i, step in updates)
    last = code.last_uses()
    for step in reversed(code.steps):
        if step.may_alias:
            end = max((last[value] for value in step.outputs), default=0)
            last.update((value, max(last[value], end)) for value in step.inputs)

    steps: list[Step] = []
    for step in code.steps:
        steps.append(step)
        if step.type == "slice" and step.inputs[0] in updated_at:
            (whole,), (part,) = step.inputs, step.outputs
            is_small = 2 * byte_size(part.spec) <= byte_size(whole.spec)
            view = Value(part.spec)
            if (
                is_small
                and last[part] >= updated_at[whole]
                and (copy := code.new_step("copy", view))
            ):
                step.outputs, copy.outputs = (view,), (part,)
                copy.source = step.source
                steps.append(copy)
    code.steps = steps
