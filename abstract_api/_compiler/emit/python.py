"""Writing a schedule out as straight-line Python, which frees each array after its last use.

a = exp(x)      ->    def run(arrays): (p0,) = arrays; arrays.clear()
y = sum(a)                v0 = g0(p0); del p0; v0 = g1(v0); return (v0,)
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from abstract_api._compiler.ir import Value
from abstract_api._compiler.kernels.schedule import KernelCall, Schedule
from abstract_api._core.consuming import Consuming, Loan
from abstract_api._core.op_record import Effect
from abstract_api._dispatch.laziness import evaluating
from abstract_api._support.meter import Meter
from abstract_api._support.python_source import Source
from abstract_api._support.references import count_references

# Python's compiler takes 4 KB for each line of a function, and more than linear time.
_STEPS_PER_FUNCTION = 2000
_first = operator.itemgetter(0)


def generate(schedule: Schedule) -> Callable[[list[Any]], tuple[Any, ...]]:
    """A function of a list of arrays, which it empties so that it can free or reuse them."""
    return _Writer(schedule, consumes=True).function()


def meter_for(schedule: Schedule) -> Meter:
    """The meter that counts and times the runs of `schedule`."""
    steps = [(tuple([op.name for op in step.ops]), step.source) for step in schedule.steps]
    return Meter(schedule.function.name, schedule.backend, steps)


def generate_plain(schedule: Schedule) -> Callable[..., tuple[Any, ...]]:
    """A function of the arrays themselves, which does nothing but call kernels."""
    return _Writer(schedule, consumes=False).function()


def _commit_point(schedule: Schedule) -> int | None:
    """The step before which donated tensors release their arrays. None if no step reuses those.

    A failure before it leaves the tensors usable. After it, Ctrl-C is held back.
    """
    steps = schedule.steps
    start = next((i + 1 for i in reversed(range(len(steps))) if _may_not_finish(steps[i])), 0)
    if schedule.backend.buffers is None:
        return start
    return next((i for i in range(start, len(steps)) if _may_overwrite_input(steps[i])), None)


def _may_not_finish(step: KernelCall) -> bool:
    ops = [op for op in step.signature.all_ops if not (op.calls and op is step.op)]
    return any(op.loops or op.effect is not Effect.PURE for op in ops)


def _may_overwrite_input(step: KernelCall) -> bool:
    return isinstance(step.kernel, Consuming) or any(
        candidate.checked for candidate in step.candidates
    )


class _Writer:
    """A long graph becomes several functions, which pass values on in the dict `s`."""

    def __init__(self, schedule: Schedule, consumes: bool) -> None:
        self._schedule = schedule
        self._consumes = consumes
        self._source = Source()
        self._last = schedule.last_uses()
        self._parts: list[list[str]] = [
            [] for _ in range(0, len(schedule.steps) or 1, _STEPS_PER_FUNCTION)
        ]
        self._is_long = len(self._parts) > 1
        self._names = {
            value: f"s[{i}]" if self._is_long else f"p{i}"
            for i, value in enumerate(schedule.parameters)
        }
        self._kernels: dict[str, bool] = {}
        """The global name of each kernel, and whether the kernel gives a sequence."""
        self._free: list[str] = []
        self._fresh = (f"v{i}" for i in itertools.count())

    def function(self) -> Callable[..., tuple[Any, ...]]:
        schedule, parts, source = self._schedule, self._parts, self._source
        name = schedule.function.name
        parameters = self._listed(schedule.parameters)
        commit = _commit_point(schedule) if self._consumes else None
        for i, step in enumerate(schedule.steps):
            lines = parts[i // _STEPS_PER_FUNCTION]
            if i == commit:
                lines.append(f"if isinstance(arrays, {source.name(Loan)}): arrays.commit()")
            self._write(lines, i, step)
        parts[-1].append(f"return ({self._listed(schedule.outputs)})")
        if self._is_long:
            functions = [source.name(source.function(name, "s, arrays", lines)) for lines in parts]
            *calls, final = [f"{function}(s, arrays)" for function in functions]
            body = ["s = dict(enumerate(arrays))", *calls, f"return {final}"]
            if self._consumes:
                body.insert(1, "arrays.clear()")
                return _metered(source, schedule, body, self._kernels)
            return source.function(name, "*arrays", body)
        if self._consumes:
            body = [f"({parameters}) = arrays", "arrays.clear()", *parts[0]]
            return _metered(source, schedule, body, self._kernels)
        return source.function(name, parameters, parts[0])

    def _write(self, lines: list[str], i: int, step: KernelCall) -> None:
        names, last = self._names, self._last
        operands = self._listed(step.inputs)
        constants = self._schedule.constants
        dying = [
            names[x] for x in dict.fromkeys(step.inputs) if last[x] == i and x not in constants
        ]
        dead = [name for name in dying if name[0] == "v"]
        deleted = [name for name in dying if name[0] != "v"]
        if self._consumes and isinstance(step.kernel, Consuming):
            lines += [f"given = [{operands}]", *(f"del {name}" for name in dying)]
            self._free += dead
            call = f"{self._kernel(step.kernel.consume, step)}(given)"
            dead, deleted = [], ["given"]
        else:
            call = self._call(lines, step, operands)
        # A dead value's variable is taken over or deleted, which frees its array at once.
        for value in step.outputs:
            part = min(last[value] // _STEPS_PER_FUNCTION, len(self._parts) - 1)
            if part > i // _STEPS_PER_FUNCTION:
                names[value] = f"s[{len(names)}]"
            else:
                names[value] = (dead or self._free or [next(self._fresh)]).pop()
        results = self._listed(step.outputs)
        lines.append(f"{f'({results})' if step.multiple else results[:-2]} = {call}")
        dead += [names[value] for value in step.outputs if last[value] == i]
        self._free += dead
        if dead or deleted:
            lines.append(f"del {', '.join(dead + deleted)}")

    def _call(self, lines: list[str], step: KernelCall, operands: str) -> str:
        kernel = self._kernel(step.kernel, step)
        call = f"{kernel}({operands})"
        for n in reversed(range(len(step.candidates))):
            out = "" if step.is_update else "out={}"
            overwrite = f"{self._kernel(step.overwriting, step)}({operands}{out})"
            call = self._either(lines, step, n, overwrite, call)
        return call

    def _kernel(self, kernel: object, step: KernelCall) -> str:
        name = self._source.name(kernel)
        self._kernels[name] = step.multiple
        return name

    def _either(
        self, lines: list[str], step: KernelCall, number: int, if_free: str, otherwise: str
    ) -> str:
        """Code for `if_free` if candidate `number` is free, with its name in place of `{}`."""
        candidate = step.candidates[number]
        name = self._names[candidate.value]
        if not candidate.checked:
            return if_free.format(name)
        assert self._schedule.backend.buffers is not None
        count, first = self._source.name(count_references), self._source.name(_first)
        is_exclusive = self._source.name(self._schedule.backend.buffers.is_exclusive)
        flag = f"free{number}"
        # References are counted while a list has the array, and no variable does.
        is_free = f"{count}({first}, box) == 1 and {is_exclusive}(box[0])"
        lines.append(f"box = [{name}]; del {name}; {flag} = {is_free}; {name} = box.pop()")
        return f"{if_free.format(name)} if {flag} else {otherwise}"

    def _listed(self, values: Iterable[Value]) -> str:
        names = self._names
        for value in values:
            if value not in names:
                constant = self._schedule.constants[value]
                names[value] = self._source.name(constant.native)
                self._source.name(constant)  # Other shapes of the function share it.
        return "".join([f"{names[value]}, " for value in values])


def _metered(
    source: Source, schedule: Schedule, body: list[str], kernels: dict[str, bool]
) -> Callable[[list[Any]], tuple[Any, ...]]:
    """A function of `arrays` that counts its runs.

    In a profile the same code runs with a clock around each kernel, so it reuses the same memory.
    """
    meter, evaluate = meter_for(schedule), schedule.backend.evaluate
    profiles = source.name(meter.profiles)

    @functools.cache
    def timed() -> Callable[..., Any]:
        clocked = {
            name: meter.clocked(evaluating(evaluate, source.globals[name], multiple))
            for name, multiple in kernels.items()
        }
        return source.variant(run, {**clocked, profiles: ()})

    header = [
        f"if {profiles} and {source.name(meter)}.is_watched():",
        f"    return {source.name(meter)}.by_steps({source.name(timed)}(), arrays)",
        f"next({source.name(meter.runs)})",
    ]
    run = source.function(schedule.function.name, "arrays", header + body)
    return run
