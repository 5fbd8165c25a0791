"""Constant folding: making a call at compile time, with the kernel that would have made it.

a = iota(4)
b = exp(a)       ->    y = x * [1, 2.72, 7.39, 20.1]
y = x * b
"""

from __future__ import annotations

from abstract_api._array.conversion import COPY
from abstract_api._array.shape.manipulation import BROADCAST_TO
from abstract_api._compiler.ir import Value, byte_size
from abstract_api._compiler.kernels.schedule import Constant, KernelCall, Schedule
from abstract_api._compiler.passes.dead_code import remove_dead_code
from abstract_api._core.op_record import Effect
from abstract_api._dispatch.laziness import evaluating

# A folded result stays in memory as long as the function does.
_LARGEST = 1 << 20
_TOTAL = 1 << 26


def fold_constants(schedule: Schedule) -> None:
    """Fold what depends only on constants, within a budget of memory."""
    if schedule.backend.folds_constants:
        constants, budget, kept = schedule.constants, _TOTAL, []
        for call in schedule.steps:
            size = _folded_size(call, constants)
            if size is None or size > min(_LARGEST, budget):
                kept.append(call)
                continue
            budget -= size
            kernel = evaluating(schedule.backend.evaluate, call.kernel, call.multiple)
            results = schedule.backend.guard(kernel)(*(constants[x].native for x in call.inputs))
            natives = results if call.multiple else [results]
            constants.update(zip(call.outputs, map(Constant, natives), strict=True))
        schedule.steps = kept
    outputs = schedule.outputs
    schedule.outputs = tuple(_fresh(schedule, value) for value in outputs)
    if schedule.outputs != outputs:
        remove_dead_code(schedule)


def _folded_size(call: KernelCall, constants: dict[Value, Constant]) -> int | None:
    """The bytes of the call's results, or None if it cannot be folded."""
    for value in call.inputs:
        if value not in constants:
            return None
    # What may raise, print or loop has to do so at each call.
    if call.op.effect is not Effect.PURE or call.signature.functions:
        return None
    return sum(map(byte_size, call.signature.outputs))


def _fresh(schedule: Schedule, output: Value) -> Value:
    """A constant is returned as a copy, so that the results of two calls share nothing.

    Of a broadcast scalar, such as a frozen parameter's gradient, only the scalar is copied.
    """
    copy = output.made_by(COPY)
    broadcast = (copy.inputs[0] if copy else output).made_by(BROADCAST_TO)
    if broadcast and (element := broadcast.inputs[0]) in schedule.constants and not element.shape:
        call = schedule.new_call(BROADCAST_TO, _fresh(schedule, element), shape=output.shape)
    else:
        call = schedule.new_call(COPY, output) if output in schedule.constants else None
    if call is None:
        return output
    schedule.steps.append(call)
    return call.outputs[0]
