"""Deferring Python's signal handlers while a call that donates its arguments is running.

In `state = step(state)`, Ctrl-C after the donation and before the assignment would lose both the
old state and the new. So handlers are swapped for stand-ins that only note the signal. A deferred
handler runs at the start of the next such call, or by a timer just after this one has returned.
"""

from __future__ import annotations

# The functions of `signal` convert to enums, which would take longer than a small step does.
import _signal  # type: ignore[import-not-found]
import _thread
import functools
import os
import signal
import threading
from collections.abc import Callable
from itertools import compress
from types import FrameType
from typing import NoReturn, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")
_SECONDS_TO_ASSIGN = 0.05
_SIGNALS = sorted(map(int, signal.valid_signals()))

_held: dict[int, None] = {signal.SIGINT: None}
"""The signals that have ever had a `_StandIn`, in the order in which handlers are put back."""
_due: dict[int, Callable[[], object]] = {}
"""The calls of handlers that were deferred, by signal."""
_timers: list[threading.Timer] = []
"""At most one timer, which will send a deferred signal again. Whoever pops it must deliver."""
_is_holding = False


class _StandIn:
    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _due.setdefault(number, functools.partial(self.handler, number, frame))
        if not _is_holding:
            _deliver()


def hold_signals() -> None:
    """Defer all handlers, until the function that is `releasing_signals` has returned."""
    global _is_holding
    if not _runs_handlers():
        return
    _is_holding = True
    for number in compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
        handler = _signal.getsignal(number)
        # asyncio learns of signals through a pipe, and would count the timer's repeat too.
        if type(handler) is not _StandIn and getattr(handler, "__name__", "") != "_sighandler_noop":
            _held[number] = None
            _signal.signal(number, _StandIn(handler))


def releasing_signals(f: Callable[_P, _R]) -> Callable[_P, _R]:
    """`f`, which may `hold_signals`."""

    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if _is_holding or not _runs_handlers():
            return f(*args, **kwargs)
        if _due and _take_timer():
            _deliver()
        try:
            return f(*args, **kwargs)
        finally:
            _release()

    return call


def before_due_signals(f: Callable[_P, _R]) -> Callable[_P, _R]:
    """`f`, which is not cut short by a signal that came before it and was deferred."""

    @functools.wraps(f)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        global _is_holding
        if not (_due and _runs_handlers() and _take_timer()):
            return f(*args, **kwargs)
        try:
            _is_holding = True
            return f(*args, **kwargs)
        finally:
            _is_holding = False
            _deliver()

    return call


def _runs_handlers() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _release() -> None:
    global _is_holding
    try:
        if not _due:
            _put_back()
    except BaseException as error:  # A restored handler raised before the rest were restored.
        _due[signal.SIGINT] = functools.partial(_raise, error)
    if _due:
        hold_signals()
        _timers.append(timer := threading.Timer(_SECONDS_TO_ASSIGN, _remind, [next(iter(_due))]))
        timer.start()
    _is_holding = False


def _put_back() -> None:
    # The program may have set another handler since.
    found = {n: handler for n in _held if type(handler := _signal.getsignal(n)) is _StandIn}
    handlers = [stand_in.handler for stand_in in found.values()]
    # Python runs handlers only at calls and loops. Unpacking is neither, so none runs here.
    _ = [*map(_signal.signal, found, handlers)]


def _deliver() -> None:
    _take_timer()
    _put_back()
    try:
        if _due:
            _due.pop(next(iter(_due)))()
    finally:
        if _due:
            _deliver()


def _take_timer() -> bool:
    try:
        _timers.pop().cancel()
    except IndexError:
        return False
    return True


def _remind(number: int) -> None:
    if not _take_timer():
        return
    if type(_signal.getsignal(number)) is not _StandIn:
        _due.pop(number, None)  # The program no longer wants that handler.
    elif hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, number)  # It also ends a wait.
    else:
        _thread.interrupt_main(signal.Signals(number))


def _raise(error: BaseException) -> NoReturn:
    raise error


def _forget_parents_signals() -> None:
    global _is_holding
    _is_holding = False
    _due.clear()
    _timers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_signals)
