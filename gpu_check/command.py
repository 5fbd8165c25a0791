"""Checks the torch backend on a GPU, and writes one report. It needs no install and no network.

The status is 0 if everything passed, 1 if anything failed or did not run, and 2 if it cannot start.
"""

from __future__ import annotations

import argparse
import dataclasses
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from gpu_check import checkout, plan
from gpu_check.report import Report
from gpu_check.scheduler import run_stages
from gpu_check.supervisor import Launch


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python gpu_check", description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is a short rehearsal")
    add(
        "--report",
        type=Path,
        default=Path("gpu-check.json"),
        metavar="FILE",
        help="where to write the report (default: %(default)s)",
    )
    add("--wheels", type=Path, metavar="DIR", help="take missing packages from the wheels here")
    add(
        "--seconds",
        type=float,
        metavar="N",
        help=f"the deadline for the whole run (default: {plan.SECONDS['cuda']:g} on a GPU)",
    )
    names = [stage.name for stage in (*plan.SIDE_BY_SIDE, plan.BENCHMARKS)]
    add("--stage", action="append", choices=names, help="run only this stage; may be repeated")
    add("-k", default="", metavar="TEXT", help="run only the checks whose names hold this")
    return parser


def _can_write_in(folder: Path) -> bool:
    try:
        with tempfile.TemporaryFile(dir=folder):
            return True
    except OSError:
        return False


def main(argv: Sequence[str] | None = None) -> int:
    start, command = time.monotonic(), parser()
    arguments = command.parse_args(argv)
    seconds = plan.SECONDS[arguments.device] if arguments.seconds is None else arguments.seconds
    if not 0 < seconds < 1e6:
        command.error(f"--seconds must be a positive number under a million, not {seconds:g}")
    path = arguments.report
    if (path.exists() and not path.is_file()) or not _can_write_in(path.parent):
        command.error(
            f"--report must name a plain file in a folder that can be written, not {path}"
        )

    def chosen(*stages: plan.Stage) -> list[plan.Stage]:
        wanted = [s for s in stages if not arguments.stage or s.name in arguments.stage]
        return [dataclasses.replace(stage, only=arguments.k) for stage in wanted]

    first, last = chosen(*plan.SIDE_BY_SIDE), chosen(plan.BENCHMARKS)
    # As an exception, the signal ends the workers too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        try:
            launch = Launch(arguments.device, checkout.environment(Path(folder), arguments.wheels))
        except checkout.Unusable as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
        report = Report(path.resolve(), arguments.device, [plan.MACHINE, *first, *last])
        try:
            run_stages([plan.MACHINE], launch, report, start + seconds)
            if report.stages[plan.MACHINE.name].verdict != "passed":
                return 2
            share = 1 - plan.SHARE_FOR_BENCHMARKS * len(last)
            run_stages(first, launch, report, start + seconds * share)
            run_stages(last, launch, report, start + seconds)
        except KeyboardInterrupt:
            return 1
        finally:
            print(report.summary(), flush=True)
    if arguments.k and not report.has_passed:
        print(f"Only checks whose names hold {arguments.k!r} ran. If none does, the run fails.")
    return int(not report.has_passed)
