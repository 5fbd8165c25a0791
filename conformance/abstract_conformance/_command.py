"""`abstract-api conformance`: running the checks, and reporting on them."""

from __future__ import annotations

import json
import sys
import time
from collections import Counter, defaultdict
from contextlib import nullcontext
from pathlib import Path

from rich.console import Console
from rich.progress import track
from rich.table import Table

from abstract_api.backend import DType, dtypes as dt
from abstract_api.errors import ArgumentError
from abstract_conformance._checks import Check, Result, Status
from abstract_conformance._running import Request, results_of, selected

_FAILURES_SHOWN = 20
Results = list[tuple[Check, Result]]


def run(request: Request, report: Path | None, brief: bool) -> int:
    """Run the suite, print its report, and return the exit status."""
    started = time.perf_counter()
    backend, expression = request.backend, request.expression
    checks = selected(request)
    if not checks:
        raise ArgumentError(f"no check matches {expression!r}; their names are like add-int8-eager")
    terminal = sys.stdout.isatty()
    console = Console(markup=False, emoji=False, highlight=False, width=None if terminal else 120)

    # The file is opened first, so that a bad path does not cost a whole run.
    with report.open("w", encoding="utf-8") if report else nullcontext() as file:
        pairs = zip(checks, results_of(request), strict=True)
        results = list(
            track(
                pairs, backend, len(checks), console=console, transient=True, disable=not terminal
            )
        )
        counts = Counter(result.status for _, result in results)
        if file:
            summary = {status.name.lower(): counts[status] for status in Status}
            json.dump({**request._asdict(), **summary, "checks": _records(results)}, file, indent=1)

    failures = [(check, result) for check, result in results if result.status is Status.FAILED]
    if brief:
        for check, result in failures:
            line = result.detail.partition("\n")[0]
            console.print(f"FAILED {check.name}: {line}", soft_wrap=True)
    else:
        _print_in_full(console, results, failures)
    tally = ", ".join(f"{counts[status]} {status.value}" for status in Status)
    console.print(f"\n{backend}: {tally} in {time.perf_counter() - started:.0f} s")
    return 1 if failures else 0


def _print_in_full(console: Console, results: Results, failures: Results) -> None:
    console.print(_table(results))
    console.print(
        "ok: passed in every mode   n/a: unsupported   known: known to fail   FAIL: see below"
    )
    for check, result in failures[:_FAILURES_SHOWN]:
        console.print(f"\nFAILED {check.name}: {result.detail}", soft_wrap=True)
    if len(failures) > _FAILURES_SHOWN:
        console.print(
            f"\n{len(failures) - _FAILURES_SHOWN} more failed; use -k or --json to see them."
        )


def _records(results: Results) -> list[dict[str, object]]:
    return [
        {
            "name": check.name,
            "subject": check.subject,
            "dtype": check.dtype and check.dtype.name,
            "mode": check.mode,
            "status": result.status.name.lower(),
            "detail": result.detail,
        }
        for check, result in results
    ]


def _table(results: Results) -> Table:
    cells: dict[str, dict[DType | None, set[Status]]] = defaultdict(lambda: defaultdict(set))
    for check, result in results:
        cells[check.subject if check.dtype else "(interfaces)"][check.dtype].add(result.status)
    dtypes = dt.in_order(frozenset(check.dtype for check, _ in results if check.dtype))
    table = Table("op", *(map(_short, dtypes) if dtypes else [""]), box=None, padding=(0, 1, 0, 0))
    for subject, row in cells.items():
        table.add_row(subject, *(_cell(row[key]) for key in ([None] if None in row else dtypes)))
    return table


def _short(dtype: DType) -> str:
    return {dt.bool: "bool", dt.bfloat16: "bf16"}.get(dtype, f"{dtype.name[0]}{dtype.bits}")


def _cell(statuses: set[Status]) -> str:
    marks = {
        Status.FAILED: "FAIL",
        Status.KNOWN: "known",
        Status.PASSED: "ok",
        Status.UNSUPPORTED: "n/a",
    }
    return next((mark for status, mark in marks.items() if status in statuses), "")
