"""Timing pieces of work for `ab.profile`. With no profile open, a caller tests only `RECORDERS`."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from time import perf_counter_ns
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, Protocol

from abstract_api._support.call_site import SourceLine, user_line

Kind = Literal["op", "transfer", "call", "executor", "trace", "compile"]


class Device(Protocol):
    """What a span needs of an immediate context."""

    name: str

    def synchronize(self) -> None: ...


class Work(NamedTuple):
    """What a span times."""

    name: str
    kind: Kind
    backend: str
    source: SourceLine


class Recorder(Protocol):
    """What a span needs of a profile."""

    thread: int
    devices: set[Device]
    """The devices that it has seen work on since it was opened."""

    def record(self, work: Work, start: int, end: int, own: int) -> None:
        """Note a span, in nanoseconds. `own` leaves out the spans inside it."""


RECORDERS: list[Recorder] = []
"""The open profiles of all threads."""
INHERITED: ContextVar[tuple[Recorder, ...]] = ContextVar("abstract_api.profiles", default=())
"""The profiles that follow a copy of their thread's context variables into another thread."""


class _Thread(threading.local):
    """What compiled code must see. A backend's `guard` may hide the context variables from it."""

    innermost: Span | None = None
    inherited: tuple[Recorder, ...] = ()
    caller: SourceLine | None = None


_thread = _Thread()
_NOTHING = nullcontext()


def listeners(kind: Kind) -> list[Recorder]:
    """The profiles that are to see work of this kind, if this thread does it next."""
    outer = _thread.innermost
    # An executor may be tracing or capturing the kernels, which a wait for the device would spoil.
    if outer is not None and outer.work.kind in ("executor", "compile") and kind != "compile":
        return []
    here = threading.get_ident()
    inherited = INHERITED.get() + _thread.inherited + (outer.recorders if outer else ())
    return [each for each in tuple(RECORDERS) if each.thread == here or each in inherited]


def followed(guarded: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled code in its backend's `guard`, into which profiles and the caller's line follow."""

    def run(*arrays: Any) -> Any:
        if not RECORDERS:
            return guarded(*arrays)
        before = _thread.inherited, _thread.caller
        _thread.inherited, _thread.caller = INHERITED.get(), user_line()
        try:
            return guarded(*arrays)
        finally:
            _thread.inherited, _thread.caller = before

    return run


def span(
    name: str, kind: Kind, device: Device | None = None, source: SourceLine | None = None
) -> AbstractContextManager[None]:
    """Time the block, and the work that it leaves on `device`, if a profile is open."""
    if RECORDERS and (recorders := listeners(kind)):
        return Span(recorders, name, kind, device, source)
    return _NOTHING


@contextmanager
def compiling(name: str) -> Iterator[None]:
    """`ab.profile` shows this block as the compiling of `name`, and none of the ops inside it.

    The garbage collector waits. A compiler's many short-lived objects would have it walk the heap.
    """
    pauses = gc.isenabled()
    try:
        if pauses:
            _collector.is_paused = True
            gc.disable()
        with span(name, "compile"):
            yield
    finally:
        if pauses:
            _resume_collector()


def _resume_collector() -> None:
    if _collector.is_paused:
        _collector.is_paused = False
        gc.enable()


_collector = SimpleNamespace(is_paused=False)
if hasattr(os, "register_at_fork"):  # The thread that paused it does not live on in a child.
    os.register_at_fork(after_in_child=_resume_collector)


class Span:
    """One timed block. Times are in nanoseconds."""

    __slots__ = ("_device", "_made", "_outer", "_start", "nested_time", "recorders", "work")

    def __init__(
        self,
        recorders: list[Recorder],
        name: str,
        kind: Kind,
        device: Device | None,
        source: SourceLine | None,
    ) -> None:
        self._made = perf_counter_ns()
        self._outer = outer = _thread.innermost
        self._device = device
        self.nested_time = 0
        self.recorders = tuple(recorders)
        # A trace is the only span inside which the user's code runs.
        if source is None and outer is not None and outer.work.kind != "trace":
            source = outer.work.source
        source = source or _thread.caller or user_line()
        self.work: Work = Work(name, kind, device.name if device else "", source)

    def __enter__(self) -> None:
        device = self._device
        for recorder in self.recorders:
            if device is not None and device not in recorder.devices:
                device.synchronize()  # Work from before the profile would land on this span.
                recorder.devices.add(device)
        _thread.innermost = self
        self._start = perf_counter_ns()

    def __exit__(self, error: object, *details: object) -> None:
        try:
            if error is None and self._device is not None:
                self._device.synchronize()
        finally:
            end = perf_counter_ns()
            _thread.innermost = self._outer
            for recorder in self.recorders:
                recorder.record(self.work, self._start, end, end - self._start - self.nested_time)
            if self._outer is not None:  # It is not charged for this bookkeeping either.
                self._outer.nested_time += perf_counter_ns() - self._made
