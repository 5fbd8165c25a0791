"""`profile`: where the time goes, by op and by line."""

from __future__ import annotations

import linecache
import os
import threading
from collections import Counter
from time import perf_counter_ns
from typing import Any, Literal, NamedTuple, Self

from abstract_api._support.columns import in_columns
from abstract_api._support.locks import new_lock
from abstract_api._support.spans import INHERITED, RECORDERS, Device, Work
from abstract_api._tools.trace_events import Event, title_of, write_trace
from abstract_api.errors import ArgumentError

_FIGURES = "calls", "time", "per call", "share"
_LONGEST_CODE = 60


class OpRow(NamedTuple):
    """The time of one op, or of other work of one name and kind, on one backend."""

    name: str
    kind: str
    """One of "op", "transfer", "call", "executor", "trace" and "compile"."""
    backend: str
    """Empty for tracing and compiling."""
    calls: int
    seconds: float
    """Of all the calls together, without that of any other row inside them."""
    share: float
    """Of the time of all rows, from 0 to 1."""


class LineRow(NamedTuple):
    """The time of all the work that one line of the user's asked for, its gradient included."""

    file: str
    line: int
    calls: int
    seconds: float
    share: float


class _Recording:
    """Totals, whose size depends on the program alone, and as many events as there is room for."""

    def __init__(self, max_events: int) -> None:
        self.thread = 0
        self.devices: set[Device] = set()
        self.lock = new_lock()
        self.totals: dict[Work, list[Any]] = {}
        """The calls and the nanoseconds of each work, and the one copy of it that events share."""
        self.events: list[Event] = []
        self.thread_names: dict[int, str] = {}
        self.dropped = 0
        self._max_events = max_events

    def record(self, work: Work, start: int, end: int, own: int) -> None:
        with self.lock:
            total = self.totals.setdefault(work, [0, 0, work])
            total[0] += 1
            total[1] += own
            if len(self.events) >= self._max_events:
                self.dropped += 1
                return
            thread = threading.current_thread()
            number = thread.native_id or 0
            self.thread_names[number] = thread.name
            self.events.append(Event(total[2], number, start, end))


class profile:
    """Inside `with ab.profile() as p:`, each op of this thread is timed. Then `print(p)`.

    Compiled functions run as they always do, and each of their steps is attributed to the line that
    traced it. The device is waited for after each op. Entering `p` again adds to it.

    The tables cover the whole block. The trace file holds its first `max_events` events.
    """

    def __init__(self, *, max_events: int = 200_000) -> None:
        _check_count("max_events", max_events)
        self._recording = _Recording(max_events)
        self._origin = perf_counter_ns()
        self._opened: int | None = None
        self._elapsed = 0

    def __enter__(self) -> Self:
        recording = self._recording
        with recording.lock:
            if self._opened is not None:
                raise ArgumentError("this profile is already open. Make another with ab.profile().")
            self._opened = perf_counter_ns()
        recording.thread = threading.get_ident()
        INHERITED.set((*INHERITED.get(), recording))
        RECORDERS.append(recording)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._opened is None:
            return
        RECORDERS.remove(self._recording)
        self._recording.devices.clear()
        # Generators may close their profiles in any order, which a token would not allow.
        INHERITED.set(tuple(each for each in INHERITED.get() if each is not self._recording))
        self._elapsed += perf_counter_ns() - self._opened
        self._opened = None

    @property
    def seconds(self) -> float:
        """How long the block took. What the rows do not account for was spent between ops."""
        opened = self._opened
        return (self._elapsed + (0 if opened is None else perf_counter_ns() - opened)) / 1e9

    def rows(self, by: Literal["op", "line"] = "op") -> list[Any]:
        """Named tuples, the slowest first. Each ends with `calls`, `seconds` and `share`.

        By op, they begin with `name`, `kind` and `backend`; by line, with `file` and `line`.
        """
        if by not in ("op", "line"):
            raise ArgumentError(f'profile: `by` is "op" or "line", not {by!r:.80}')
        calls: Counter[tuple[Any, ...]] = Counter()
        times: Counter[tuple[Any, ...]] = Counter()
        with self._recording.lock:
            for count, nanoseconds, work in self._recording.totals.values():
                key = work[:3] if by == "op" else work.source[:2]
                calls[key] += count
                times[key] += nanoseconds
        row: Any = OpRow if by == "op" else LineRow
        whole = times.total() or 1
        return [row(*key, calls[key], n / 1e9, n / whole) for key, n in times.most_common()]

    def table(self, by: Literal["op", "line"] = "op", *, limit: int | None = None) -> str:
        """The rows as text. With `limit`, those after the slowest few are summed in one."""
        if limit is not None:
            _check_count("limit", limit)
        rows = self.rows(by)
        shown, rest = rows[:limit], rows[len(rows) if limit is None else limit :]
        cells = [(*_described(row), *_figures(*row[-3:])) for row in shown]
        if rest:
            sums = map(sum, zip(*(row[-3:] for row in rest), strict=True))
            cells.append((f"{len(rest):,} more", "", *_figures(*sums)))
        recorded = _duration(sum(row.seconds for row in rows))
        headings = ("op", "backend") if by == "op" else ("line", "code")
        lines = in_columns(headings + _FIGURES, cells, _FIGURES)
        return "\n".join([*lines, f"{recorded} in these rows, {_duration(self.seconds)} in all"])

    def save(self, path: str | os.PathLike[str], /) -> None:
        """Write a timeline for Perfetto, as Chrome's JSON. `path` is replaced all at once."""
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"profile: save takes a path, not a {type(path).__name__}")
        recording = self._recording
        with recording.lock:
            events, names = recording.events.copy(), recording.thread_names.copy()
            dropped = recording.dropped
        write_trace(os.fspath(path), events, names, self._origin, dropped)

    def __str__(self) -> str:
        by_op, _, _ = self.table("op", limit=20).rpartition("\n")
        return f"{by_op}\n\n{self.table('line', limit=20)}"

    __repr__ = __str__


def _check_count(name: str, value: object) -> None:
    if type(value) is not int or value < 0:
        raise ArgumentError(f"profile: `{name}` is an int of 0 or more, not {value!r:.80}")


def _described(row: OpRow | LineRow) -> tuple[str, str]:
    if isinstance(row, OpRow):
        return title_of(row.name, row.kind), row.backend
    # A loaded graph may name any path, and only source files are worth opening.
    is_source = row.file.endswith(".py") or row.file in linecache.cache
    code = linecache.getline(row.file, row.line).strip() if is_source else ""
    if len(code) > _LONGEST_CODE:
        code = f"{code[: _LONGEST_CODE - 3]}..."
    return f"{row.file.removeprefix(os.getcwd() + os.sep)}:{row.line}", code


def _figures(calls: float, seconds: float, share: float) -> tuple[str, ...]:
    return f"{calls:,}", _duration(seconds), _duration(seconds / calls), f"{share:.1%}"


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
