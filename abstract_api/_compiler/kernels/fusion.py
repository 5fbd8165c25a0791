"""Giving two calls to one of the backend's fused kernels.

p = matmul(x, w)      ->    y = addmm(x, w, b)
y = p + b
"""

from __future__ import annotations

from abstract_api._compiler.ir import Value
from abstract_api._compiler.kernels.schedule import KernelCall, Schedule


def fuse(schedule: Schedule) -> None:
    """Fuse each call with one before it whose result nothing else uses, where the backend can."""
    leaders = {first for first, _ in schedule.backend.fusions}
    producers = {
        call.outputs[0]: call
        for call in schedule.steps
        if call.op.name in leaders
        and call.plain_op
        and not call.multiple
        and call.signature.is_pure
    }
    if not producers:
        return
    uses = schedule.use_counts()
    producers = {value: call for value, call in producers.items() if uses[value] == 1}
    absorbed = {_absorb(schedule, call, producers) for call in schedule.steps if call.plain_op}
    schedule.steps = [call for call in schedule.steps if call not in absorbed]


def _absorb(
    schedule: Schedule, call: KernelCall, producers: dict[Value, KernelCall]
) -> KernelCall | None:
    """The producer that has been made a part of `call`, if any."""
    for position, value in enumerate(call.inputs):
        first = producers.get(value)
        if first is None or first.is_fused:
            continue
        fusion = schedule.backend.fusions.get((first.op.name, call.op.name))
        kernel = fusion and fusion(first.signature, call.signature, position)
        if kernel is not None:
            call.inputs = first.inputs + call.inputs[:position] + call.inputs[position + 1 :]
            call.kernel, call.is_fused = kernel, True
            call.source, call.merged = first.source, first.ops
            return first
    return None
