"""Planning, for an executor, which donated input is to hold which result.

    cache2 = scatter(cache, v, i)     ->    scatter(cache, v, i), in place;  cache holds result 0
    w2 = w - g                              w2 = w - g;                      w holds result 1

An executor runs a program as a whole, so this is settled ahead, and not by counting references.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from abstract_api._compiler.ir import Value
from abstract_api._compiler.kernels.schedule import KernelCall, Schedule
from abstract_api._compiler.memory.reuse import owning
from abstract_api._core.consuming import Loan
from abstract_api._core.op_record import Effect
from abstract_api._dispatch.buffers import Buffers
from abstract_api._dispatch.immediate import Kernel


def plan_donations(schedule: Schedule) -> tuple[Schedule, dict[int, int]]:
    """A schedule that updates its owned parameters in place, and the output that each one holds.

    A parameter that can hold no output is left out, and is not written to.
    """
    buffers, donated = schedule.backend.buffers, set(schedule.owned)
    # Ctrl-C is held back while an executor has donated arrays, so it must be sure to finish.
    if not donated or any(s.loops or s.op.effect is Effect.ORDERED for s in schedule.steps):
        return schedule, {}
    while buffers is not None and donated:
        steps, holders = _write_in_place(schedule, buffers, donated)
        if holders.keys() == donated:
            return dataclasses.replace(schedule, steps=steps), holders
        donated = set(holders)
    return schedule, {}


def _write_in_place(
    schedule: Schedule, buffers: Buffers, donated: set[int]
) -> tuple[list[KernelCall], dict[int, int]]:
    last = schedule.last_uses()
    # The values that are all of a donated array, and those that may share its memory.
    whole = {schedule.parameters[i]: i for i in donated}
    sharing = {i: [value] for value, i in whole.items()}
    viewed: dict[Value, set[int]] = defaultdict(set, {value: {i} for value, i in whole.items()})

    def is_free(x: Value, at: int, step: KernelCall) -> bool:
        others = sharing[whole[x]] if x in whole else None
        if others is None or max(last[value] for value in others) > at:
            return False
        return sum(whole[x] in viewed[value] for value in step.inputs) == 1

    steps = []
    for at, step in enumerate(schedule.steps):
        written = step.updated
        if written and all(is_free(x, at, step) for x in written):
            if kernel := buffers.in_place(step.signature):
                step = dataclasses.replace(step, kernel=kernel)
                for x, y in zip(written, step.outputs, strict=True):
                    whole[y], viewed[y] = whole[x], {whole[x]}
                    sharing[whole[x]].append(y)
        elif step.may_alias:
            for i in set[int]().union(*(viewed[value] for value in step.inputs)):
                sharing[i] += step.outputs
                for y in step.outputs:
                    viewed[y].add(i)
        steps.append(step)

    fresh: defaultdict[Any, list[int]] = defaultdict(list)
    returned: defaultdict[int, list[int]] = defaultdict(list)
    for j, y in enumerate(schedule.outputs):
        for i in viewed[y]:
            returned[i].append(j)
        if not viewed[y]:
            fresh[y.spec].append(j)
    holders = {}
    for i in sorted(donated):
        if not returned[i] and (candidates := fresh[schedule.parameters[i].spec]):
            holders[i] = candidates.pop(0)
        elif len(returned[i]) == 1 and schedule.outputs[returned[i][0]] in whole:
            holders[i] = returned[i][0]
    return steps, holders


def giving_donations(run: Kernel, schedule: Schedule, donated: Sequence[int]) -> Kernel:
    """`run(arrays)`, for an executor that writes to the arrays at the `donated` positions."""
    call = owning(schedule, schedule.parameters, donated, run)

    def consume(arrays: list[Any]) -> Any:
        if not isinstance(arrays, Loan):
            return call(arrays)
        arrays.commit()
        try:
            return call(arrays)
        except BaseException:
            arrays.give_back()
            raise

    return consume
