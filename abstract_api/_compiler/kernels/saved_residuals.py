"""Letting a backward kernel use what its forward kernel found, such as a norm's mean.

y = layer_norm(x)                   ->    y, saved = layer_norm(x)
dx = layer_norm_backward(g, x)            dx = layer_norm_backward(y, saved, g, x)
"""

from __future__ import annotations

from abstract_api._compiler.ir import Value
from abstract_api._compiler.kernels.schedule import KernelCall, Schedule
from abstract_api._core import dtypes as dt
from abstract_api._core.op_record import OpRecord
from abstract_api._core.specs import TensorSpec

# What a forward kernel saves is its own business. This spec keeps every pass away from it.
_OPAQUE = TensorSpec((), dt.bool)


def pair_with_backward(schedule: Schedule) -> None:
    """Pair each `NAME_backward(g, x, ...)` with the latest `NAME(x, ...)`, if the backend can."""
    pairings = schedule.backend.pairings
    forwards: dict[tuple[OpRecord | None, Value], KernelCall] = {}
    for call in schedule.steps if pairings else ():
        if not call.is_own:
            continue
        if call.op.name in pairings:
            forwards[call.op, call.inputs[0]] = call
        elif forwards and len(call.inputs) > 1:
            forward = forwards.get((call.op.backward_of, call.inputs[1]))
            if forward and _same_operands(forward, call):
                _pair(schedule, forward, call)


def _same_operands(forward: KernelCall, backward: KernelCall) -> bool:
    """The backward op may lack a required input, such as a bias, but no optional one, as a mask."""
    given = backward.inputs[1:]
    optional = {len(call.inputs) - len(call.op.inputs) for call in (forward, backward)}
    return (
        len(optional) == 1
        and forward.inputs[: len(given)] == given
        and forward.params == backward.params
    )


def _pair(schedule: Schedule, forward: KernelCall, backward: KernelCall) -> None:
    kernels = schedule.backend.pairings[forward.op.name](forward.signature, backward.signature)
    if kernels is None:
        return
    if not forward.is_fused:
        forward.kernel, forward.is_fused, forward.multiple = kernels[0], True, True
        forward.outputs += (Value(_OPAQUE),)
    backward.kernel, backward.is_fused = kernels[1], True
    backward.inputs = forward.outputs + backward.inputs
