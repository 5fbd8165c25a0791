"""What of a graph is compiled to machine code by default.

It depends on the graph alone and never on timings, so a function gives the same bits in every run.
"""

from __future__ import annotations

import functools
import math
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from abstract_api.backend import OPS, Effect, ImmediateContext, ir
from abstract_native._plan.checks import early_checks, ranges_of

# With fewer steps, on smaller arrays and with no loop, compiling takes longer than it would save.
_FEWEST_STEPS = 16
_FEWEST_BYTES = 1 << 17
# LLVM takes about a second for this many steps on a few elements each.
_MOST_SMALL_STEPS = 10_000
# Less donated state than this is quicker to copy than to split the graph for.
_FEWEST_DONATED_BYTES = 1 << 19
_FREE = OPS["constant"], OPS["copy"], OPS["full"]


def _bytes_of(x: ir.Value) -> int:
    return math.prod(x.shape) * x.dtype.numpy.itemsize


def _largest_array(step: ir.Step) -> int:
    return max(map(_bytes_of, step.inputs + step.outputs), default=0)


class Choice(NamedTuple):
    reason: str | None
    """Why a region is not compiled as a whole. None if it is."""
    runs: Sequence[Sequence[ir.Step]] = ()
    """The runs of its steps that are compiled."""


class _Explaining(threading.local):
    notes: list[Any] | None = None
    """Where `explain` collects each choice and each layout that is made."""


explaining = _Explaining()


def note(what: object) -> None:
    if explaining.notes is not None:
        explaining.notes.append(what)


def choose(backend: ImmediateContext, region: ir.Region) -> Choice:
    """What is compiled of `region` when no executor is named."""
    steps = _working(region.steps)
    if reason := _why_not_worthwhile(steps) or why_unavailable():
        return Choice(reason)

    from abstract_native._target import NativeTarget

    target = NativeTarget(backend)
    # A step that is left to the backend costs a call of Python and a copy, on top of its kernel.
    left = [step for step in steps if target.why_not_native(step.signature)]
    left_bytes, all_bytes = (sum(map(_largest_array, each)) for each in (left, steps))
    outside, ends = _around_donations(region, set(left))
    if any(step.op.collective for step in steps):
        reason = "it has collectives"
    elif 4 * len(left) > len(steps) or 2 * left_bytes > all_bytes:
        reason = f"too much of it needs the backend's kernels, such as {left[0].op.name}"
    if reason:
        kernels = {*left, *(step for step in steps if step.op.collective)}
        outside |= {step for step in region.steps if not kernels.isdisjoint(_working([step]))}
    elif outside or ends:
        reason = "a loop, or a step that may raise, must not cost it the donated arrays"
    else:
        return Choice(None, [region.steps])
    runs: list[list[ir.Step]] = [[]]
    for step in region.steps:
        if step not in outside:
            runs[-1].append(step)
        if step in outside or step in ends:
            runs.append([])
    return Choice(reason, [run for run in runs if not _why_not_worthwhile(_working(run))])


def _working(steps: Sequence[ir.Step]) -> list[ir.Step]:
    """The steps that compute something, including those inside branches and loops."""
    inner = (each for step in steps for region in step.regions.values() for each in region.walk())
    return [step for step in (*steps, *inner) if not (step.op.rearranges or step.op in _FREE)]


def _around_donations(region: ir.Region, left: set[ir.Step]) -> tuple[set[ir.Step], set[ir.Step]]:
    """The updates to leave to Python, which can undo them, and the steps that must end a run.

    Machine code writes to a donated array only once nothing can fail, and never in a program with a
    loop or a print. Compiled as a whole, such a program would copy the array.
    """
    donated = {region.parameters[i] for i in region.owned}
    if sum(map(_bytes_of, donated)) < _FEWEST_DONATED_BYTES:
        return set(), set()
    early, updates, outside = set(early_checks(region.steps)), list[ir.Step](), set[ir.Step]()
    last_loop_or_print, ends = None, set[ir.Step]()
    for step in region.steps:
        if step.op.regions or step in left or (ranges_of(step) and step not in early):
            outside.update(updates)
        if any(op.loops or op.effect is Effect.ORDERED for op in step.signature.all_ops):
            last_loop_or_print, ends = step, set()
        elif last_loop_or_print and not donated.isdisjoint(step.inputs):
            ends = {last_loop_or_print}
        if step.op.updates and not step.op.multiple and step.inputs[0] in donated:
            donated.update(step.outputs)
            if _bytes_of(step.inputs[0]) >= _FEWEST_BYTES:
                updates.append(step)
    return outside, ends


def _why_not_worthwhile(steps: Sequence[ir.Step]) -> str | None:
    small = sum(_largest_array(step) < _FEWEST_BYTES for step in steps)
    if not any(step.op.loops for step in steps):
        if small == len(steps) < _FEWEST_STEPS:
            return "it is too small to repay compiling"
        if len(steps) == 1 and not steps[0].op.decomposition:
            return "it is one call of the backend's kernel"
    if small > _MOST_SMALL_STEPS:
        return f"it has over {_MOST_SMALL_STEPS:,} small steps, which are too slow to compile"
    return None


@functools.cache
def why_unavailable() -> str | None:
    """Why no machine code can be made here, or None."""
    if sys.platform not in ("linux", "darwin"):
        return "machine code is made only on Linux and macOS"
    try:
        from abstract_native._runtime.linker import host_machine
    except (ImportError, OSError) as error:
        return f"llvmlite cannot be imported ({error})"
    if not host_machine().is_supported:
        return "this processor has neither AVX2 nor NEON"
    return None
