"""`explain`: what the native executor makes of a function."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import abstract_api as ab
from abstract_api.backend.tracing import printable
from abstract_native._choice import Choice, explaining
from abstract_native._layout import Layout
from abstract_native._plan.items import Block, Branch, Group, HostCall, Loop, Routine, Statement
from abstract_native._target import NativeTarget


@dataclass(frozen=True, repr=False)
class Report:
    """It prints as the plan, or as the reason why there is none."""

    reason: str | None
    """Why the function is not compiled as a whole. None if it is."""
    plan: str = ""
    """The loops, products and calls of the backend's kernels, in order, with their lines."""
    llvm: str = ""
    """The generated code, in LLVM's assembly language."""

    def __repr__(self) -> str:
        if self.reason is None:
            return self.plan
        if not self.plan:
            return f"It stays in Python: {self.reason}."
        return f"Python calls these parts of it, since {self.reason}.\n\n{self.plan}"


def report(f: Callable[..., Any], args: Sequence[Any], donate_argnums: Any) -> Report:
    # Donation uses up a `Tensor`, so it is given shallow copies of the caller's.
    args = ab.tree.map(lambda x: copy.copy(x) if isinstance(x, ab.Tensor) else x, args)
    explaining.notes = notes = list[Any]()
    try:
        ab.jit(lambda *args: f(*args), donate_argnums=donate_argnums)(*args)
    finally:
        explaining.notes = None
    reasons = [note.reason for note in notes if isinstance(note, Choice)]
    reason = reasons[0] if reasons else "its arrays are not in host memory, or nothing is computed"
    layouts = [note for note in notes if isinstance(note, Layout)]
    if not layouts:
        return Report(reason)

    from abstract_native._runtime import linker

    plans = ["\n".join(map(printable, _lines(x.block, x.target))) for x in layouts]
    code = linker.module_text(linker.reachable([layout.code.symbol for layout in layouts]))
    return Report(reason, "\n\n".join(plans), code)


def _name(s: Statement) -> str:
    if s.gathered or s.scattered:
        return "gather" if s.gathered else f"scatter by {s.combine}" if s.combine else "scatter"
    if not s.combine:
        return s.op
    return f"{s.op}, " * (s.op != "copy") + f"reduce by {s.combine}"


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
            yield f"loop over {list(item.shape)}: {', '.join(map(_name, item.statements))}{where}"
        elif isinstance(item, Routine):
            yield f"{item.name} of {' and '.join(str(list(x.shape)) for x in item.reads)}{where}"
        elif isinstance(item, HostCall) and item.condition:
            yield f"check the indices{where}"
        elif isinstance(item, HostCall) and item.steps and not item.steps[0].op.regions:
            step = item.steps[0]
            yield f"{step.op.name} in Python, as {target.why_not_native(step.signature)}{where}"
        elif isinstance(item, Loop | Branch):
            name = item.steps[0].op.name
            titles = [name, "else" if isinstance(item, Branch) else "do"]
            for title, inner in zip(titles, item.blocks, strict=False):
                yield f"{title}:{where}"
                yield from (f"    {line}" for line in _lines(inner, target))
