"""`disable_jit`: running everything op by op, for a debugger."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from abstract_api._core.interfaces import AbstractContext
from abstract_api._dispatch.immediate import ImmediateContext
from abstract_api._dispatch.scope import home
from abstract_api.rtti import isa

DISABLED: ContextVar[bool] = ContextVar("abstract_api.jit_disabled", default=False)


@contextmanager
def disable_jit(disable: bool = True) -> Iterator[None]:
    """Inside `with ab.disable_jit():`, `jit` and `remat` just call their function.

    `cond`, `while_loop` and `scan` become Python's own `if` and loops, so every tensor has a value
    to look at. It holds for the current thread.
    """
    token = DISABLED.set(bool(disable))
    try:
        yield
    finally:
        DISABLED.reset(token)


def runs_in_python(device: AbstractContext) -> bool:
    """Whether control flow on `device` should do without subgraphs. `ab.trace` still needs them."""
    return DISABLED.get() and isa(home(device), ImmediateContext)
