"""The native executor: `jit` on a CPU compiles graphs to machine code, with LLVM.

It is a plugin for any backend whose arrays are in host memory. Importing it does not load LLVM.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from abstract_api.backend import Executor, ExtraExecutor, ImmediateContext, hookimpl

if TYPE_CHECKING:
    from abstract_api.backend import ir
    from abstract_native._report import Report

__all__ = ["explain"]
ABSTRACT_API_VERSION = 1


def explain(f: Callable[..., Any], *args: Any) -> Report:
    """What plain `jit` makes of `f(*args)`: its loops and code, or why it stays in Python."""
    from abstract_native._report import report

    return report(f, args)


@hookimpl
def abstract_api_executors() -> list[ExtraExecutor]:
    return [ExtraExecutor("host", "native", _create, is_default_for=_is_worthwhile)]


def _create(context: ImmediateContext) -> Executor:
    from abstract_native._executor import compile_program

    return functools.partial(compile_program, context)


def _is_worthwhile(context: ImmediateContext, region: ir.Region) -> bool:
    from abstract_native._choice import why_python

    return why_python(context, region) is None
