"""Schedules: functions from the number of steps taken to the learning rate of the next."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from abstract_api._array import namespace as xp
from abstract_api._array.define.op import tensor_of
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api.optim._arguments import checked_number, checked_steps

Schedule = Callable[[Tensor], Tensor | float]


@dataclass(frozen=True, eq=False)
class _Schedule:
    """A schedule that is pickled as the call that made it, since a closure cannot be."""

    rate: Callable[[Tensor | int], Tensor]
    remake: Callable[[], object]

    def __call__(self, step: Tensor | int) -> Tensor:
        return self.rate(step)

    def __reduce__(self) -> tuple[Callable[[], object], tuple[()]]:
        return self.remake, ()


def _progress(step: Tensor | int, steps: int) -> tuple[Tensor, Tensor]:
    """The fractions done and left. Each is counted, as `1 - done` is inexact near the end."""
    done = xp.clip(step, 0, steps)
    return done / steps, (steps - done) / steps


def linear_schedule(start: float, end: float, steps: int) -> Callable[[Tensor | int], Tensor]:
    """A straight line from `start` to `end`, which it keeps after `steps`."""
    name = "linear_schedule"
    start, end = checked_number(name, "start", start), checked_number(name, "end", end)
    steps = checked_steps(name, "steps", steps)

    def schedule(step: Tensor | int) -> Tensor:
        done, left = _progress(step, steps)
        return start * left + end * done

    return _Schedule(schedule, partial(linear_schedule, start, end, steps))


def cosine_schedule(start: float, end: float, steps: int) -> Callable[[Tensor | int], Tensor]:
    """Half a cosine wave from `start` to `end`, which it keeps after `steps`."""
    name = "cosine_schedule"
    start, end = checked_number(name, "start", start), checked_number(name, "end", end)
    steps = checked_steps(name, "steps", steps)

    def schedule(step: Tensor | int) -> Tensor:
        done, left = (xp.square(xp.sin(part * (math.pi / 2))) for part in _progress(step, steps))
        return start * left + end * done

    return _Schedule(schedule, partial(cosine_schedule, start, end, steps))


def exponential_schedule(
    start: float, factor: float, *, every: int = 1
) -> Callable[[Tensor | int], Tensor]:
    """`start`, multiplied by `factor` after each `every` steps."""
    name = "exponential_schedule"
    start, factor = checked_number(name, "start", start), checked_number(name, "factor", factor)
    every = checked_steps(name, "every", every)
    remake = partial(exponential_schedule, start, factor, every=every)
    return _Schedule(lambda step: start * _power(factor, tensor_of(step) // every), remake)


def milestone_schedule(
    start: float, factor: float, milestones: Iterable[int]
) -> Callable[[Tensor | int], Tensor]:
    """`start`, multiplied by `factor` at each of the steps in `milestones`."""
    name = "milestone_schedule"
    start, factor = checked_number(name, "start", start), checked_number(name, "factor", factor)
    listed = milestones if isinstance(milestones, Iterable) else [milestones]
    steps = [checked_steps(name, "milestones", step, least=0) for step in listed]
    remake = partial(milestone_schedule, start, factor, steps)
    return _Schedule(
        lambda step: start * _power(factor, xp.sum(xp.greater_equal(step, steps))), remake
    )


def warmup_schedule(
    then: float | Schedule, steps: int, *, start: float = 0.0
) -> Callable[[Tensor | int], Tensor]:
    """A straight line from `start` for `steps`, up to a rate or a schedule that begins there."""
    name = "warmup_schedule"
    start, steps = checked_number(name, "start", start), checked_steps(name, "steps", steps, 0)
    rate = then if callable(then) else checked_number(name, "then", then)

    def schedule(step: Tensor | int) -> Tensor:
        later = rate(xp.maximum(step - steps, 0)) if callable(rate) else rate
        done, left = _progress(step if steps else xp.ones_like(step), steps or 1)
        return start * left + later * done

    return _Schedule(schedule, partial(warmup_schedule, rate, steps, start=start))


def _power(base: float, count: Tensor) -> Tensor:
    # Rounding a base such as 0.9999 to float32 would give an error that grows with the count.
    return xp.exp(count * math.log(base)) if base else xp.astype(count == 0, dt.float32)
