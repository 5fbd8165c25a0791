"""Whether a graph is compiled to machine code by default.

It depends on the graph alone and never on timings, so a function gives the same bits in every run.
"""

from __future__ import annotations

import functools
import math
import sys

from abstract_api.backend import OPS, ImmediateContext, ir

# With fewer steps, on smaller arrays and with no loop, compiling takes longer than it would save.
_FEWEST_STEPS = 16
_FEWEST_BYTES = 1 << 17
# LLVM takes about a second for this many steps on a few elements each.
_MOST_SMALL_STEPS = 10_000
_FREE = OPS["constant"], OPS["copy"], OPS["full"]


def _bytes(step: ir.Step) -> int:
    return max(
        (math.prod(x.shape) * x.dtype.numpy.itemsize for x in step.inputs + step.outputs), default=0
    )


def why_python(backend: ImmediateContext, region: ir.Region) -> str | None:
    """Why `region` is not compiled unless that is asked for, or None if it is."""
    steps = [step for step in region.walk() if not (step.op.rearranges or step.op in _FREE)]
    small = sum(_bytes(step) < _FEWEST_BYTES for step in steps)
    if not any(step.op.loops for step in steps):
        if small == len(steps) < _FEWEST_STEPS:
            return "it is too small to repay compiling"
        if len(steps) == 1 and not steps[0].op.decomposition:
            return "it is one call of the backend's kernel"
    if small > _MOST_SMALL_STEPS:
        return (
            f"it has over {_MOST_SMALL_STEPS:,} small steps, which would take too long to compile"
        )
    if any(step.op.collective for step in steps):
        return "it has collectives"
    if reason := why_unavailable():
        return reason

    from abstract_native._target import NativeTarget

    target = NativeTarget(backend)
    # Each of these costs a call of Python and a copy of its arrays, on top of its kernel.
    left = [step for step in steps if target.why_not_native(step.signature)]
    if 4 * len(left) > len(steps) or 2 * sum(map(_bytes, left)) > sum(map(_bytes, steps)):
        return f"too much of it needs the backend's kernels, such as {left[0].op.name}"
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
