"""Prints the page of the shipped backends' results, from the suite's `--json` files."""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

HEAD = """# Results of the backends

<!-- `make backend-results` writes this page, with generators/backend_results.py. -->

These are the shipped backends under the [conformance suite](../extending/conformance.md),
on x86-64 Linux with no GPU. A backend with a sample ran only that many checks, drawn with seed 0.
"""
OPS = """
## By op

A number is the largest error that the op's checks saw in `float32`, in units in the last place.
Where terms cancel, the unit is that of the terms. *ok* passed with no `float32` result to measure,
*n/a* is unsupported, and a blank was not drawn.
"""
TOTALS = "passed", "failed", "blocked", "unsupported", "known"


def table(rows: list[list[str]]) -> str:
    rule = "|---|" + "--:|" * (len(rows[0]) - 1)
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([head, rule, *body])


def cell(checks: list[Any]) -> str:
    statuses = {check["status"] for check in checks}
    if wrong := statuses - {"passed", "unsupported"}:
        return f"**{min(wrong)}**"
    errors = [c["ulps"] for c in checks if c["dtype"] == "float32" and c["ulps"] is not None]
    return (
        f"{max(errors):.3g}" if errors else "ok" if "passed" in statuses else "n/a" * bool(checks)
    )


def page(reports: list[Any]) -> str:
    names = [f"`{report['backend']}`" for report in reports]
    totals = [["Backend", "Sample", "Passed", "Failed", "Blocked", "Unsupported", "Known to fail"]]
    by_op: dict[str, list[list[Any]]] = defaultdict(lambda: [[] for _ in reports])
    for i, report in enumerate(reports):
        sample = f"{report['sample']:,}" if report["sample"] else "all"
        totals.append([names[i], sample, *(f"{report[key]:,}" for key in TOTALS)])
        for check in report["checks"]:
            by_op[check["subject"] if check["dtype"] else "(interfaces)"][i].append(check)
    ops = [[f"`{op}`", *map(cell, by_op[op])] for op in sorted(by_op)]
    return "\n".join([HEAD, table(totals), OPS, table([["Op", *names], *ops])])


if __name__ == "__main__":
    print(page([json.loads(Path(path).read_text("utf-8")) for path in sys.argv[1:]]))
