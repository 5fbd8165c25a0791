"""The report as one HTML page that needs no other file."""

from __future__ import annotations

import base64
import hashlib
import html
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import resources
from string import Template

from abstract_api.backend import DType, dtypes as dt
from abstract_conformance._checks.verdicts import Status
from abstract_conformance._runner.report import MARKS, Outcome, Report, as_text, short_name, worst


def _escaped(text: object) -> str:
    return html.escape(as_text(str(text)))


def html_page(report: Report) -> str:
    """All that came from the backend is escaped, and only the page's own script may run."""
    files = resources.files(__package__)
    template, style, script = (
        files.joinpath(f"page.{end}").read_text("utf-8") for end in ("html", "css", "js")
    )
    dtypes = dt.in_order(frozenset(check.dtype for check, _ in report.results if check.dtype))
    failed = [outcome for fault in report.faults for outcome in fault.failures]
    anchors = {check.name: f"failure-{i}" for i, (check, _) in enumerate(failed)}
    notes = report.describe_gaps() if report.counts[Status.BLOCKED] else ""
    return Template(template).substitute(
        backend=_escaped(report.backend),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        totals="".join(
            f'<li class="{s.name.lower()}"><b>{report.counts[s]:,}</b> {s.value}</li>'
            for s in Status
        ),
        statuses="".join(f'<option value="{s.name.lower()}">{s.value}</option>' for s in Status),
        dtypes="".join(f"<option>{dtype}</option>" for dtype in dtypes),
        headings="".join(f'<th data-dtype="{d}" title="{d}">{short_name(d)}</th>' for d in dtypes),
        rows="\n".join(_rows(report, dtypes, anchors)),
        faults="\n".join(_faults(report, anchors)) or "<p>None.</p>",
        gaps=f"<h2>What is missing</h2><pre>{_escaped(notes)}</pre>" if notes else "",
    )


def _rows(report: Report, dtypes: Sequence[DType], anchors: dict[str, str]) -> Iterator[str]:
    cells: dict[str, dict[DType | None, list[Outcome]]] = defaultdict(lambda: defaultdict(list))
    for check, result in report.results:
        cells[check.subject][check.dtype].append((check, result))
    for subject, row in sorted(cells.items(), key=lambda item: None in item[1]):
        if None in row:
            entries = _cell(row[None], anchors, f'colspan="{len(dtypes) or 1}"')
        else:
            entries = "".join(_cell(row[d], anchors, f'data-dtype="{d}"') for d in dtypes)
        name = _escaped(subject)
        yield f'<tr data-name="{name}"><th>{name.replace("_", "_<wbr>")}</th>{entries}</tr>'


def _cell(outcomes: Sequence[Outcome], anchors: dict[str, str], attribute: str) -> str:
    status = worst({result.status for _, result in outcomes})
    if status is None:
        return f"<td {attribute}></td>"
    errors = [result.ulps for _, result in outcomes if result.ulps is not None]
    text = MARKS[status]
    if errors:
        size = "∞" if max(errors) == math.inf else f"{max(errors):.3g}"
        text = size if status is Status.PASSED else f"{text} {size}"
    if anchor := next((anchors[c.name] for c, _ in outcomes if c.name in anchors), None):
        text = f'<a href="#{anchor}">{text}</a>'
    lines = [
        " ".join([f"{check.mode}: {result.status.value}", *result.detail.splitlines()[:1]])
        for check, result in outcomes
    ]
    title = _escaped("\n".join(lines))
    return f'<td {attribute} class="{status.name.lower()}" title="{title}">{text}</td>'


def _faults(report: Report, anchors: dict[str, str]) -> Iterator[str]:
    for culprit, failures in report.faults:
        count = f"{len(failures):,} check{'s' * (len(failures) > 1)}"
        yield f"<section><h3>{_escaped(culprit)} <small>{count}</small></h3>"
        for i, (check, result) in enumerate(failures):
            name, dtype = _escaped(f"{check.name} {culprit}"), check.dtype or ""
            data = f'data-name="{name}" data-dtype="{dtype}"'
            yield (
                f'<details id="{anchors[check.name]}" {data}{" open" * (not i)}>'
                f"<summary>{_escaped(check.name)}</summary>"
                f"<pre>{_escaped(result.detail)}</pre></details>"
            )
        yield "</section>"
