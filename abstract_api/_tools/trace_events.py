"""Writing a profile's timeline in Chrome's trace event format."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from abstract_api._support.atomic import replacing
from abstract_api._support.printable import printable
from abstract_api._support.spans import Work


class Event(NamedTuple):
    """One span, in nanoseconds."""

    work: Work
    thread: int
    start: int
    end: int


def title_of(name: str, kind: str) -> str:
    """What tables and timelines call a piece of work. A function's name could be an op's too."""
    return name if kind in ("op", "transfer") else f"{name} ({kind})"


def write_trace(
    path: str, events: Sequence[Event], threads: Mapping[int, str], origin: int, dropped: int
) -> None:
    """Write `events`, with times from `origin`, and a mark at their end if more were `dropped`."""
    with replacing(path) as file:
        file.write(b'{"displayTimeUnit": "ns", "traceEvents": [')
        for i, entry in enumerate(_entries(events, threads, origin, dropped)):
            file.write(f"{',' if i else ''}\n{json.dumps(entry)}".encode())
        file.write(b"\n]}\n")


def _entries(
    events: Sequence[Event], threads: Mapping[int, str], origin: int, dropped: int
) -> Iterator[dict[str, Any]]:
    process = os.getpid()

    def entry(phase: str, name: str, thread: int, time: int, **more: Any) -> dict[str, Any]:
        microseconds = (time - origin) / 1e3
        return dict(
            name=printable(name), ph=phase, ts=microseconds, pid=process, tid=thread, **more
        )

    for thread, name in threads.items():
        yield entry("M", "thread_name", thread, origin, args={"name": printable(name)})
    # A viewer takes the first of two events that start together for the outer one.
    for work, thread, start, end in sorted(events, key=lambda event: (event.start, -event.end)):
        details = {"backend": work.backend, "source": printable(str(work.source))}
        title = title_of(work.name, work.kind)
        yield entry("X", title, thread, start, dur=(end - start) / 1e3, cat=work.kind, args=details)
    if dropped:
        thread, end = (events[-1].thread, events[-1].end) if events else (process, origin)
        yield entry("i", f"{dropped:,} more events did not fit in max_events", thread, end, s="g")
