"""The report as JUnit XML, which CI servers show."""

from __future__ import annotations

from xml.etree import ElementTree

from abstract_conformance._checks.verdicts import Status
from abstract_conformance._runner.report import Report, as_text

_TAGS = {
    Status.FAILED: "failure",
    Status.BLOCKED: "error",
    Status.UNSUPPORTED: "skipped",
    Status.KNOWN: "skipped",
}


def junit_xml(report: Report) -> str:
    """A test case for each check. One that is blocked is an error."""
    counts, name = report.counts, as_text(report.backend)
    totals = {
        "tests": len(report.results),
        "failures": counts[Status.FAILED],
        "errors": counts[Status.BLOCKED],
        "skipped": counts[Status.UNSUPPORTED] + counts[Status.KNOWN],
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {k: str(n) for k, n in totals.items()}, name=name
    )
    for check, result in report.results:
        names = {"classname": as_text(f"{name}.{check.subject}"), "name": as_text(check.name)}
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{result.seconds:.3f}")
        if tag := _TAGS.get(result.status):
            detail = as_text(result.detail)
            message = detail.partition("\n")[0]
            ElementTree.SubElement(
                case, tag, message=message, type=result.status.value
            ).text = detail
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"
