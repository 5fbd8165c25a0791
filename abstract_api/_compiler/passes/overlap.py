"""Overlap: starting a collective once its input is ready, and waiting where its result is used.

g2 = a @ b                    g2 = a @ b
g1 = c @ d            ->      t = all_reduce(g2)     # It goes on in the background.
m2 = all_reduce(g2)           g1 = c @ d
                              m2 = wait(t)

Starts only move up and waits only move down. So at each wait, all collectives that come earlier in
the program have been started, and ranks that planned differently can fall back on that order.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Mapping

from abstract_api._compiler.ir import Region, Step, Value, byte_size
from abstract_api._core.op_record import NO_ATTRS, Effect, OpRecord, Signature

WAIT = OpRecord(
    "wait", ("started",), dtype=tuple, shape=tuple, effect=Effect.ORDERED, collective=True
)
"""Gives the result of a start. It is in no graph, so it is not registered."""

# A smaller collective takes less time than handing it to a thread, and cutting compiled code up.
_FEWEST_BYTES = 1 << 15
# Likewise for the bytes that are read and written while it runs.
_LEAST_WORK = 1 << 17
# How many waits may be put off at once. Each keeps the input of its collective alive.
_MOST_DEFERRED = 2
_PACKING = frozenset(["concat", "slice", "pad", "copy", "astype"])

_Place = tuple[int, ...]
"""Sorts the steps. One that is moved has the place of the one it follows, and one more int."""


def overlap_collectives(region: Region) -> list[Step]:
    """Split collectives into a start and a `WAIT`. Gives the starts, in the program's order."""
    waits = {step: _wait_for(step) for step in region.steps if _can_overlap(step)}
    if not any(map(_is_large, waits)):
        return []
    region.steps = [new for step in region.steps for new in (step, waits.get(step)) if new]
    for start, wait in waits.items():
        wait.replace(start)
        start.outputs = wait.inputs
    _hoist_starts(region, waits)
    _sink_waits(region, waits)
    return _rejoin_idle(region, waits)


def _can_overlap(step: Step) -> bool:
    """An empty collective is a barrier, and stays one."""
    has_background = getattr(step.op, "background", None) is not None  # A trait of `Collective`.
    return has_background and byte_size(step.inputs[0].spec) > 0


def _size(start: Step) -> int:
    return max(byte_size(x.spec) for x in start.inputs + start.outputs)


def _is_large(start: Step) -> bool:
    return _size(start) >= _FEWEST_BYTES


def _wait_for(step: Step) -> Step:
    specs = step.signature.outputs
    return Step(Signature(WAIT, NO_ATTRS, {}, specs, specs, ()), (Value(specs[0], step),))


def _fences(region: Region, waits: Mapping[Step, Step]) -> set[Step]:
    """The steps that nothing is in flight at: other collectives, and the first of another group."""
    fences, group = set(), None
    for step in region.steps:
        if step in waits:
            if step.params["group"] != group:
                fences.add(step)
            group = step.params["group"]
        elif step.op is not WAIT and step.signature.has_collectives:
            fences.add(step)
    return fences


def _repacks(step: Step) -> bool:
    return step.op.rearranges or step.op.name in _PACKING


def _hoist_starts(region: Region, waits: Mapping[Step, Step]) -> None:
    """Move each start up, with the cheap steps that pack its input, such as a bucket's concat."""
    uses, fences, counter = region.use_counts(), _fences(region, waits), itertools.count()
    places: dict[Step, _Place] = {step: (i,) for i, step in enumerate(region.steps)}
    counted: set[Value] = set()

    def is_cheap(step: Step) -> bool:
        if not step.signature.is_pure or step.signature.functions:
            return False
        is_private = all(uses[y] == 1 or not y.shape for y in step.outputs)
        return _repacks(step) or not step.inputs or (step.op.elementwise and is_private)

    def earliest(start: Step, floor: _Place) -> tuple[_Place, list[Step]]:
        """The place that `start` can follow, and the steps that must move with it, in order."""
        moved, seen, ahead = list[Step](), {start}, [start]
        while ahead and places[ahead[-1]] > floor:
            step = ahead.pop()
            if step is not start and not is_cheap(step):
                return places[step], moved
            moved.insert(0, step)
            for producer in {x.producer for x in step.inputs if x.producer} - seen:
                seen.add(producer)
                bisect.insort(ahead, producer, key=places.__getitem__)
        return floor, moved

    def costs_no_memory(start: Step, moved: list[Step]) -> bool:
        """Whether it reduces about as much as was computed and kept for it anyway."""
        read = {x for step in moved for x in step.inputs if x.producer not in (None, *moved)}
        kept = sum(byte_size(x.spec) for x in read - counted)
        counted.update(read)
        return "op" in start.params and 4 * kept >= byte_size(start.inputs[0].spec)

    floor: _Place = (-1,)
    latest = floor  # The latest place of a wait, or of a fence.
    prefetched: _Place | None = None  # The wait for the last collective that did cost memory.
    for step in region.steps:
        if step in fences:
            floor = latest = latest if step in waits else places[step]
        if step not in waits:
            continue
        latest = places[waits[step]]
        if not _is_large(step):
            continue
        after, moved = earliest(step, floor)
        if not costs_no_memory(step, moved):
            # A gather runs just one ahead, or all of a sharded model would be alive at once.
            previous, prefetched = prefetched, latest
            if previous is None:
                continue
            after, moved = earliest(step, max(floor, previous))
        for each in moved:  # One may be higher already, for another start that shares it.
            places[each] = min(places[each], (*after, next(counter)))
    region.steps = sorted(region.steps, key=places.__getitem__)


def _sink_waits(region: Region, waits: Mapping[Step, Step]) -> None:
    """Move each wait down, with the steps that only unpack its result."""
    fences, unstarted = _fences(region, waits), len(waits)
    large = {wait for start, wait in waits.items() if _is_large(start)}
    steps: list[Step] = []
    deferred: dict[Step, list[Step]] = {}
    behind: dict[Value, Step] = {}

    def release(chosen: list[Step]) -> None:
        # Donated arrays are updated in place only after the last wait, as any wait may raise.
        chosen = list(deferred) if chosen and not unstarted else chosen
        steps.extend(chosen)
        for wait in chosen:
            steps.extend(deferred.pop(wait))

    for step in region.steps:
        needed = [w for w in deferred if any(behind.get(x) is w for x in step.inputs)]
        is_unary = sum(bool(x.shape) for x in step.inputs) == 1
        if step in large:
            deferred[step], behind[step.outputs[0]] = [], step
            release(list(deferred)[:-_MOST_DEFERRED])
        elif len(needed) == 1 and is_unary and (_repacks(step) or step.op.elementwise):
            deferred[needed[0]].append(step)
            behind.update(dict.fromkeys(step.outputs, needed[0]))
        else:
            release(list(deferred) if step in fences else needed)
            steps.append(step)
            unstarted -= step in waits
    release(list(deferred))
    region.steps = steps


def _rejoin_idle(region: Region, waits: Mapping[Step, Step]) -> list[Step]:
    """Make one step again of a start and its wait, if too little would happen meanwhile."""
    steps: list[Step] = []
    starts, in_flight, alone, work = dict(waits), 0, None, 0.0
    for step in region.steps:
        if alone and waits[alone] is step and work < max(_LEAST_WORK, _size(alone)):
            alone.replace(step)
            del starts[alone]
        else:
            steps.append(step)
        if step in waits:
            alone, work = None if in_flight else step, 0
        elif step.op.effect is Effect.ORDERED or step.signature.functions:
            work = math.inf
        elif not step.op.rearranges:
            work += sum(byte_size(x.spec) for x in step.inputs + step.outputs)
        in_flight += (step in waits) - (step.op is WAIT)
    region.steps = steps
    return list(starts)
