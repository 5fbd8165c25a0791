"""`explain`: what the native executor makes of a function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import abstract_api as ab
from abstract_api.backend import ImmediateContext, Signature, ir
from abstract_api.backend.tracing import placement, printable
from abstract_api.rtti import cast
from abstract_native._choice import why_python
from abstract_native._layout import Layout, c_strides
from abstract_native._plan.items import Block, Branch, Group, HostCall, Loop, Routine, Statement
from abstract_native._target import NativeTarget


@dataclass(frozen=True, repr=False)
class Report:
    """It prints as the plan, or as the reason why there is none."""

    reason: str | None
    """Why the function stays in Python. None if it is compiled."""
    plan: str = ""
    """The loops, products and calls of the backend's kernels, in order, with their lines."""
    llvm: str = field(default="")
    """The generated code, in LLVM's assembly language."""

    def __repr__(self) -> str:
        return self.plan if self.reason is None else f"It stays in Python: {self.reason}."


class _AsJitLowers(ir.Target):
    def __init__(self, backend: ImmediateContext) -> None:
        self._backend = backend

    def keeps(self, signature: Signature) -> bool:
        return self._backend.kernel(signature) is not None


def report(f: Callable[..., Any], args: Sequence[Any]) -> Report:
    devices = (x.device for x in ab.tree.leaves(args) if isinstance(x, ab.Tensor))
    backend = cast(next(devices, None) or placement(), ImmediateContext)
    if "native" not in backend.executor_names():
        return Report(f"the arrays of {backend.name} are not in host memory")
    function = ab.trace(f, *args)
    if reason := why_python(backend, ir.lower(function, target=_AsJitLowers(backend))):
        return Report(reason)

    from abstract_native._runtime import linker

    target, strides = NativeTarget(backend), list(map(c_strides, function.input_specs))
    layout = Layout(ir.lower(function, target=target), target, strides, {}, linker.host_machine())
    plan = "\n".join(map(printable, _lines(layout.block, target)))
    return Report(None, plan, linker.module_text(linker.reachable([layout.code.symbol])))


def _lines(block: Block, target: NativeTarget) -> Iterator[str]:
    small = 0
    for item in (*block.items, None):
        if isinstance(item, Statement):
            small += 1
            continue
        if small:
            yield f"in registers: {small} statement{'s' * (small > 1)}"
        small = 0
        if item is None:
            return
        where = f"  # {item.steps[0].source}" if item.steps and item.steps[0].source else ""
        if isinstance(item, Group):
            names = [
                (s.combine and f"{s.op}, reduce by {s.combine}") or s.op for s in item.statements
            ]
            ops = ", ".join(names).replace("copy, reduce", "reduce")
            yield f"loop over {list(item.shape)}: {ops}{where}"
        elif isinstance(item, Routine):
            yield f"{item.name} of {' and '.join(str(list(x.shape)) for x in item.reads)}{where}"
        elif isinstance(item, HostCall) and item.condition:
            yield f"check the indices{where}"
        elif isinstance(item, HostCall) and item.steps and not item.steps[0].op.regions:
            step = item.steps[0]
            yield f"{step.op.name} in Python, as {target.why_not_native(step.signature)}{where}"
        elif isinstance(item, Loop | Branch):
            yield f"{item.steps[0].op.name}:{where}"
            for inner in item.blocks:
                yield from (f"    {line}" for line in _lines(inner, target))
