"""The guards of one trace, and checking them.

A guard is a function that reads something, and the value that it read before the trace.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from enum import Enum
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from abstract_api._core import dims
from abstract_api._core.dtypes import DType
from abstract_api._support.cache import exact_key

ABSENT: Any = type("Absent", (), {})()
"""What is read where there is no such variable, attribute or entry."""
PLAIN = (
    *(int, float, complex, str, bytes, range, type(None), type(...)),
    *(np.number, np.bool_, np.dtype, DType, PurePath),
)
"""Types whose values cannot change, and hold nothing that can."""

Read = Callable[[], Any]


def attempt(read: Read) -> Any:
    """`read()`, or `ABSENT` if there is nothing to read."""
    try:
        return read()
    except (AttributeError, LookupError, ValueError):
        return ABSENT


def same(a: Any, b: Any) -> bool:
    """Whether a trace that read `a` holds for `b`: by value for plain types, else by identity."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if isinstance(a, dims.Dim):
        return dims.same(a, b)
    if isinstance(a, MethodType):
        return bool(a == b)
    return isinstance(a, PLAIN) and bool(exact_key(a) == exact_key(b))


class Change(NamedTuple):
    """Something that was guarded, before a trace and after it."""

    name: str
    old: Any
    new: Any


class _Guard(NamedTuple):
    name: str
    read: Read
    value: Any
    holds: Callable[[Any, Any], bool]
    """`holds(value at the trace, present value)`."""

    def fails(self) -> bool:
        return not self.holds(self.value, attempt(self.read))


class Guards:
    """What a trace depends on. Each method that adds a guard reads now, and returns the value."""

    def __init__(self) -> None:
        self.unguardable: str | None = None
        """A clock or the like that the function reads, for which no guard can hold."""
        self.complete: Callable[[], None] | None = None
        """Stops the monitor, which may add guards until then. `finish` calls it."""
        # Reference guards are three parallel lists, so that `changed` can map over them in C.
        self._names: list[str] = []
        self._reads: list[Read] = []
        self._values: list[Any] = []
        self._snapshots: list[_Guard] = []
        self._during_trace: list[_Guard] = []

    def add_reference(self, name: str, read: Read) -> Any:
        """Guard which object a variable, attribute or item refers to. This is the cheap kind."""
        self._names.append(name)
        self._reads.append(read)
        self._values.append(value := attempt(read))
        return value

    def add_snapshot(self, name: str, read: Read, holds: Callable[[Any, Any], bool] = same) -> Any:
        """Guard a summary that each `read` builds anew, such as a list's items as a tuple."""
        self._snapshots.append(_Guard(name, read, value := attempt(read), holds))
        return value

    def add_during_trace(
        self, name: str, read: Read, holds: Callable[[Any, Any], bool] = same
    ) -> None:
        """Guard until `finish` only. It suits state that every use changes, as a draw does."""
        self._during_trace.append(_Guard(name, read, attempt(read), holds))

    def changed(self) -> str | None:
        """The name of something that has changed since the trace, if anything has."""
        try:
            # Every call of a jitted function comes here, so the common case runs only C code.
            identical = all(map(operator.is_, map(operator.call, self._reads), self._values))
        except (AttributeError, LookupError, ValueError):
            identical = False
        if identical and not self._snapshots:
            return None
        failed = filter(_Guard.fails, self._snapshots) if identical else self._failed()
        return next((guard.name for guard in failed), None)

    def holds_replaced_object(self) -> bool:
        """Whether it keeps a replaced object alive. A number does not count: it may come back."""
        return bool(self.changed()) and not all(_is_small(guard.value) for guard in self._failed())

    def finish(self) -> list[Change]:
        """After the trace: the guarded values that the function itself has changed."""
        complete, self.complete = self.complete, None
        if complete:
            complete()
        watched, self._during_trace = self._during_trace, []
        failed = [*self._failed(), *filter(_Guard.fails, watched)]
        return [Change(guard.name, guard.value, attempt(guard.read)) for guard in failed]

    def accept(self) -> None:
        """Guard the present values in place of those from before the trace."""
        self._values = list(map(attempt, self._reads))
        self._snapshots = [guard._replace(value=attempt(guard.read)) for guard in self._snapshots]

    def _failed(self) -> Iterator[_Guard]:
        for i, (read, value) in enumerate(zip(self._reads, self._values, strict=True)):
            if same(value, now := attempt(read)):
                self._values[i] = now  # An equal number passes the quick check from now on.
            else:
                yield _Guard(self._names[i], read, value, same)
        yield from filter(_Guard.fails, self._snapshots)


def _is_small(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_small, value))
    is_function = isinstance(value, FunctionType) and not value.__closure__
    return value is ABSENT or is_function or isinstance(value, (*PLAIN, Enum))
