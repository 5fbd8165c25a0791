"""`abstract-api conformance`: running the checks, and reporting on them."""

from __future__ import annotations

import json
import sys
import time
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

from rich.console import Console
from rich.progress import track
from rich.table import Table

from abstract_api.backend import DType, dtypes as dt
from abstract_api.errors import ArgumentError
from abstract_conformance._checks.verdicts import Status
from abstract_conformance._runner.report import Cells, Report, worst
from abstract_conformance._runner.running import Request, results_of, selected

_MARKS: dict[Status | None, str] = {
    Status.FAILED: "FAIL",
    Status.KNOWN: "known",
    Status.BLOCKED: "wait",
    Status.PASSED: "ok",
    Status.UNSUPPORTED: "n/a",
}


def run(request: Request, path: Path | None, brief: bool) -> int:
    """Run the suite, print its report, and return the exit status."""
    started = time.perf_counter()
    backend, expression = request.backend, request.expression
    checks = selected(request)
    if request.executors and not (checks or expression):
        raise ArgumentError(f"{backend} has no executors to check")
    if not checks:
        raise ArgumentError(f"no check matches {expression!r}; their names are like add-int8-eager")
    terminal = sys.stdout.isatty()
    console = Console(markup=False, emoji=False, highlight=False, width=None if terminal else 120)

    # The file is opened first, so that a bad path does not cost a whole run.
    with path.open("w", encoding="utf-8") if path else nullcontext() as file:
        pairs = zip(checks, results_of(request), strict=True)
        results = list(
            track(
                pairs, backend, len(checks), console=console, transient=True, disable=not terminal
            )
        )
        report = Report(backend, results)
        if file:
            json.dump({**request._asdict(), **report.as_json()}, file, indent=1)

    if brief:
        for fault in report.faults:
            check, result = fault.failures[0]
            line = result.detail.partition("\n")[0]
            more = f" (and {len(fault.failures) - 1} more)" if fault.failures[1:] else ""
            console.print(f"FAILED {check.name}{more}: {line}", soft_wrap=True)
    else:
        _print_table(console, report)
        if report.faults:
            console.print(f"\n{report.describe_faults()}", soft_wrap=True)
    if unused := report.describe_unused():
        console.print(f"\n{unused}", soft_wrap=True)
    counts = report.counts
    if counts[Status.BLOCKED]:
        console.print(f"\n{report.describe_gaps()}", soft_wrap=True)
    shown = [status for status in Status if counts[status] or status is not Status.BLOCKED]
    tally = ", ".join(f"{counts[status]} {status.value}" for status in shown)
    console.print(f"\n{backend}: {tally} in {time.perf_counter() - started:.0f} s")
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
    table = Table(title, *(map(_short, dtypes) if dtypes else [""]), box=None, padding=(0, 1, 0, 0))
    for subject, row in cells.items():
        keys = [None] if None in row else dtypes
        table.add_row(subject, *(_MARKS.get(worst(row.get(key, ())), "") for key in keys))
    return table


def _short(dtype: DType) -> str:
    return {dt.bool: "bool", dt.bfloat16: "bf16"}.get(dtype, f"{dtype.name[0]}{dtype.bits}")
