"""Times this library against its peers, and prints the ratios as a Markdown table.

A row's contestants must agree before they are timed. The command fails if they do not, or if a row
cannot run. A missed limit is reported, and is no failure, since it depends on the machine. It reads
/proc, and so runs on Linux.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import re
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from harness import bounds, report, turns
from harness.agreement import Disagreement
from harness.figures import Figure
from harness.processes import in_process
from harness.rows import Row, Work
from workloads import cpu_rows, gpu
from workloads.science.calls import MEAN_LIMIT


def selected(
    rows: Sequence[Row], pattern: re.Pattern[str], limits_only: bool, rounds: int | None
) -> Iterator[Row]:
    for row in rows:
        pairs = [
            pair
            for pair in row.pairs
            if pattern.search(f"{row.name}/{pair.ours}/{pair.peer}")
            and (pair.limit is not None or not limits_only)
        ]
        if pairs:
            yield dataclasses.replace(row, pairs=pairs, rounds=rounds or row.rounds)


def run_all(rows: Sequence[Row]) -> tuple[list[Figure], list[str], list[Work]]:
    """The figures, what went wrong, and the machine's rates. A failure costs only its own row."""
    figures, failures, rates = [], [], []
    for row in rows:
        if row.work:  # The machine's speed varies, so its best is sought all through the run.
            rates.append(in_process("fork", bounds.rates))
        start = time.perf_counter()
        try:
            # This process has only imported the libraries, so a fork inherits no threads or caches.
            figures += in_process("fork", partial(turns.run, row))
        except Disagreement as error:
            failures.append(f"{row.name}: {error}")
        except Exception as error:
            traceback.print_exc()
            failures.append(f"{row.name}: {type(error).__name__}: {error}")
        print(f"{row.name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return figures, failures, rates


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("-k", default="", metavar="REGEX", help="run the lines of --list that hold a match")
    add("--list", action="store_true", help="print ROW/OURS/PEER for each ratio, and run nothing")
    add("--limits-only", action="store_true", help="leave out the peers that have no limit")
    add("--rounds", type=int, metavar="N", help="in place of each row's own number")
    add("--gpu", action="store_true", help="run the GPU rows instead")
    add("--json", type=Path, metavar="FILE", help="write the figures here too")
    add("--chart", type=Path, metavar="FILE.svg", help="draw the ratios that have a limit")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    command = parser()
    arguments = command.parse_args(argv)
    if arguments.rounds is not None and arguments.rounds < 1:
        command.error(f"--rounds must be 1 or more, not {arguments.rounds}")
    for path in (arguments.json, arguments.chart):
        if path and not path.parent.is_dir():
            command.error(f"there is no folder {path.parent} for {path.name}")
    if arguments.chart and arguments.chart.suffix != ".svg":
        command.error(f"--chart writes an .svg file, not {arguments.chart.name}")
    try:
        pattern = re.compile(arguments.k)
    except re.error as error:
        command.error(f"-k {arguments.k!r} is not a regular expression: {error}")
    known = gpu.rows() if arguments.gpu else cpu_rows()
    rows = list(selected(known, pattern, arguments.limits_only, arguments.rounds))
    if not rows:
        command.error(f"nothing matches. The rows are {', '.join(row.name for row in known)}.")
    if arguments.list:
        print(*(f"{row.name}/{p.ours}/{p.peer}" for row in rows for p in row.pairs), sep="\n")
        return 0

    machine = report.machine()
    if arguments.gpu:
        # CUDA cannot be used in the fork of a process that has touched it.
        card = in_process("fork", gpu.card)
        if card is None:
            sys.exit("error: the GPU rows need a CUDA device, and torch finds none")
        machine = f"{card}, {machine}"
    figures, failures, rates = run_all(rows)
    if works := {row.name: row.work for row in rows if row.work}:
        rate = Work(max(r.bytes for r in rates), max(r.flops for r in rates))
        machine += (
            f". The bounds are {rate.bytes / 1e9:.0f} GB/s and {rate.flops / 1e9:.0f} GFLOP/s"
        )
        times = {name: bounds.seconds(work, rate) for name, work in works.items()}
        figures = [dataclasses.replace(f, bound=times.get(f.row)) for f in figures]
    print(report.table(figures), f"{machine}.", report.verdict(figures), sep="\n\n")
    for line in report.geometric_means(figures, "science", MEAN_LIMIT):
        print(line)
    for failure in failures:
        print(f"- FAILED: {failure}")
    if arguments.json:
        lines = [dataclasses.asdict(figure) for figure in figures]
        content = {"machine": machine, "figures": lines, "failures": failures}
        arguments.json.write_text(json.dumps(content, indent=1) + "\n")
    if arguments.chart and figures:
        from harness.chart import draw

        draw(figures, arguments.chart)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
