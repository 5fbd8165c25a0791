"""The current transform and the current placement. Each thread has its own."""

from __future__ import annotations

import os
from contextvars import ContextVar
from typing import TYPE_CHECKING

from abstract_api._core.attributes import Attrs
from abstract_api._core.interfaces import PLACEMENT, AbstractContext, Handles
from abstract_api._core.op import OpRecord
from abstract_api._dispatch.plugins import context
from abstract_api.errors import BackendError

if TYPE_CHECKING:
    from abstract_api._dispatch.transform import TransformContext

_ENVIRONMENT_VARIABLE = "ABSTRACT_API_BACKEND"

ACTIVE: ContextVar[TransformContext | None] = ContextVar("abstract_api.active", default=None)
active = ACTIVE.get


def placement() -> AbstractContext:
    """Where new tensors go: the innermost `with context:`, or else the default backend."""
    innermost = PLACEMENT.get()
    if innermost is not None:
        return innermost[0]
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
        self._tokens = ACTIVE.set(self._transform), PLACEMENT.set((self._device, PLACEMENT.get()))

    def __exit__(self, *exception: object) -> None:
        ACTIVE.reset(self._tokens[0])
        PLACEMENT.reset(self._tokens[1])
