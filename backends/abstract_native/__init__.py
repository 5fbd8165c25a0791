"""The native executor: `jit` on a CPU compiles graphs to machine code, with LLVM.

It is a plugin for any backend whose arrays are in host memory. Importing it does not load LLVM.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from abstract_api.backend import (
    Executor,
    ExtraExecutor,
    ImmediateContext,
    PartialExecutor,
    hookimpl,
)

if TYPE_CHECKING:
    from abstract_api.backend import ir
    from abstract_native._report import Report

__all__ = ["explain"]
ABSTRACT_API_VERSION = 1


def explain(f: Callable[..., Any], *args: Any, donate_argnums: Any = ()) -> Report:
    """Run `jit(f)` once, and give the loops and code that it made, or why it stayed in Python.

    With `donate_argnums` it plans as for a donating call, but the arguments stay as they are.
    """
    from abstract_native._report import report

    return report(f, args, donate_argnums)


@hookimpl
def abstract_api_executors() -> list[ExtraExecutor]:
    return [ExtraExecutor("host", "native", _create, choose=_choose)]


def _create(context: ImmediateContext) -> Executor:
    from abstract_native._executor import compile_program

    compile = functools.partial(compile_program, context)
    return PartialExecutor(compile, lambda step: step.signature.has_collectives)


def _choose(context: ImmediateContext, region: ir.Region) -> Sequence[Sequence[ir.Step]]:
    from abstract_native._choice import choose, note

    choice = choose(context, region)
    note(choice)
    return choice.runs
