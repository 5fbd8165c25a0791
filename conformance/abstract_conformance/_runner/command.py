"""`abstract-api conformance`: running the checks, and reporting on them."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

from rich.console import Console
from rich.progress import track
from rich.table import Table

from abstract_api.backend import dtypes as dt
from abstract_api.errors import ArgumentError
from abstract_conformance._checks.verdicts import Result, Status
from abstract_conformance._runner import last_failed
from abstract_conformance._runner.junit import junit_xml
from abstract_conformance._runner.page import html_page
from abstract_conformance._runner.report import MARKS, Cells, Report, as_text, short_name, worst
from abstract_conformance._runner.running import Request, results_of, selected


def run(request: Request, files: Mapping[str, Path], brief: bool, only_failed: bool) -> int:
    """Run the suite, print its report, write it to `files` by format, and give the exit status."""
    started = time.perf_counter()
    backend, expression = request.backend, request.expression
    if not 0 < request.timeout < 1e5:
        raise ArgumentError(
            f"--timeout is a number of seconds, under 100000; got {request.timeout}"
        )
    for path in files.values():  # A bad path must not cost a whole run, nor an earlier report.
        existed = os.path.lexists(path)
        path.open("a").close()
        if not existed:
            path.unlink()
    among = last_failed.read(request) if only_failed else None
    checks = selected(request, among)
    if not checks and among is not None and not (among and expression):
        print(f"{backend}: nothing failed when it was last run, of the checks that it has now")
    elif not checks and request.executors and not (expression or among):
        raise ArgumentError(f"{backend} has no executors to check")
    elif not checks:
        which = "check that failed last time" if only_failed else "check"
        raise ArgumentError(
            f"no {which} matches {expression!r}; their names are like add-int8-eager"
        )
    terminal = sys.stdout.isatty()
    console = Console(markup=False, emoji=False, highlight=False, width=None if terminal else 120)

    results: dict[str, Result] = {}
    # Ctrl-C or a kill ends the workers, and what has finished is still reported.
    old_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(results_of(request, checks)) as outcomes,
    ):
        for check, result in track(
            outcomes, backend, len(checks), console=console, transient=True, disable=not terminal
        ):
            results[check.name] = result
    signal.signal(signal.SIGTERM, old_handler)
    report = Report(backend, [(c, results[c.name]) for c in checks if c.name in results])
    left = len(checks) - len(results)
    last_failed.update(request, report.results, not (left or expression or request.sample))
    writers: dict[str, Callable[[Report], str]] = {
        "json": lambda report: json.dumps({**request._asdict(), **report.as_json()}, indent=1),
        "html": html_page,
        "junit": junit_xml,
    }
    for kind, path in files.items():
        path.write_text(writers[kind](report), encoding="utf-8")

    if brief:
        for fault in report.faults:
            check, result = fault.failures[0]
            line = result.detail.partition("\n")[0]
            more = f" (and {len(fault.failures) - 1} more)" if fault.failures[1:] else ""
            cause = f", through {fault.culprit}" * (fault.culprit != check.subject)
            console.print(as_text(f"FAILED {check.name}{more}{cause}: {line}"), soft_wrap=True)
    elif results:
        _print_table(console, report)
        if report.faults:
            console.print(f"\n{as_text(report.describe_faults())}", soft_wrap=True)
    if unused := report.describe_unused():
        console.print(f"\n{unused}", soft_wrap=True)
    counts = report.counts
    if counts[Status.BLOCKED]:
        console.print(f"\n{report.describe_gaps()}", soft_wrap=True)
    shown = [status for status in Status if counts[status] or status is not Status.BLOCKED]
    tally = ", ".join(f"{counts[status]} {status.value}" for status in shown)
    console.print(f"\n{backend}: {tally} in {time.perf_counter() - started:.0f} s")
    if left:
        console.print(f"It was interrupted, and {left} of its checks did not finish.")
        return 130
    return 1 if counts[Status.FAILED] or counts[Status.BLOCKED] else 0


def _print_table(console: Console, report: Report) -> None:
    if not report.is_unfinished:
        cells: Cells = defaultdict(lambda: defaultdict(set))
        for check, result in report.results:
            cells[check.subject if check.dtype else "(interfaces)"][check.dtype].add(result.status)
        console.print(_table("op", cells))
        console.print(
            "ok: passed in every mode   n/a: unsupported   known: known to fail   FAIL: see below"
        )
    elif report.kernels:
        console.print(_table("kernel", report.kernels))
        console.print("ok: passed   wait: blocked   known: known to fail   FAIL: see below")


def _table(title: str, cells: Cells) -> Table:
    dtypes = dt.in_order(frozenset(dtype for row in cells.values() for dtype in row if dtype))
    table = Table(
        title, *(map(short_name, dtypes) if dtypes else [""]), box=None, padding=(0, 1, 0, 0)
    )
    for subject, row in cells.items():
        keys = [None] if None in row else dtypes
        table.add_row(subject, *(MARKS.get(worst(row.get(key, ())), "") for key in keys))
    return table
