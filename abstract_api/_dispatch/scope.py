"""The current transform and the current placement. Each thread has its own."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from threading import get_ident
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from abstract_api._core.attributes import Attrs
from abstract_api._core.dims import STANDS_FOR_NUMBER
from abstract_api._core.interfaces import PLACEMENT, AbstractContext, Handles
from abstract_api._core.op_record import OpRecord
from abstract_api._plugins.registry import context
from abstract_api._support.call_site import ORIGIN
from abstract_api.errors import BackendError

if TYPE_CHECKING:
    from abstract_api._dispatch.transform import TransformContext

_ENVIRONMENT_VARIABLE = "ABSTRACT_API_BACKEND"

_P = ParamSpec("_P")
_R = TypeVar("_R")

# A thread may start with a copy of another's context variables, so this holds the thread's id too.
ACTIVE: ContextVar[tuple[TransformContext, int] | None] = ContextVar(
    "abstract_api.active", default=None
)
any_active: Callable[[], Any] = ACTIVE.get
"""None if there is no transform. Hot paths write `any_active() and active()` to save a call."""


def active() -> TransformContext | None:
    """The current transform of this thread, if any."""
    found = ACTIVE.get()
    return found[0] if found is not None and found[1] == get_ident() else None


def placement() -> AbstractContext:
    """Where new tensors go: the innermost `with context:`, or else the default backend."""
    innermost = PLACEMENT.get()
    while innermost is not None:
        device, innermost, thread = innermost
        if thread == get_ident() or device.is_shared:
            return device
    name = os.environ.get(_ENVIRONMENT_VARIABLE) or "numpy"
    try:
        return context(name)
    except BackendError as error:
        raise BackendError(f"the default backend (${_ENVIRONMENT_VARIABLE}): {error}") from None


def as_device(device: AbstractContext | str | None) -> AbstractContext:
    """The context that a `device=` argument means."""
    return placement() if device is None else context(device).device


def home(device: AbstractContext) -> AbstractContext:
    """The context that makes new tensors for `device`: itself, or a tracer standing in for it."""
    transform = active()
    return device if transform is None else transform.home(device)


def execute_in(
    transform: TransformContext | None, op: OpRecord, inputs: Handles, attrs: Attrs
) -> Handles:
    """Give an op to `transform`, or with none, to the context where its operands live."""
    if not inputs:
        device = placement()
        return (transform.home(device) if transform else device).execute(op, inputs, attrs)
    return (transform or inputs[0].context).execute(op, inputs, attrs)


def dispatch(op: OpRecord, inputs: Handles, attrs: Attrs) -> Handles:
    """Run an op on handles, under the current transform if there is one."""
    return execute_in(active(), op, inputs, attrs)


class Scope:
    """Inside `with Scope(transform, device):`, those are the current transform and placement."""

    __slots__ = ("_device", "_tokens", "_transform")

    def __init__(self, transform: TransformContext | None, device: AbstractContext) -> None:
        self._transform = transform
        self._device = device

    def __enter__(self) -> None:
        thread = get_ident()
        self._tokens = (
            ACTIVE.set(None if self._transform is None else (self._transform, thread)),
            PLACEMENT.set((self._device, PLACEMENT.get(), thread)),
        )

    def __exit__(self, kind: object, *exception: object) -> None:
        # The collector may close an interrupted generator at any time, under any other scope.
        if kind is not GeneratorExit:
            ACTIVE.reset(self._tokens[0])
            PLACEMENT.reset(self._tokens[1])


def restoring_scope(f: Callable[_P, _R]) -> Callable[_P, _R]:
    """`f`, after which the scope is restored even if an interrupt has cut a `with` short.

    Python may raise KeyboardInterrupt inside `__enter__` or `__exit__`. So whatever opens the
    outermost scope of a call has this around it.
    """

    @functools.wraps(f)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        before = copy_context()
        try:
            return f(*args, **kwargs)
        except BaseException:
            for variable in (ACTIVE, PLACEMENT, ORIGIN, STANDS_FOR_NUMBER):
                variable.set(before.get(variable))  # type: ignore[arg-type]
            raise

    return call
