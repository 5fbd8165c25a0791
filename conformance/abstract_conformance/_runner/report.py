"""The report of a run: a verdict on each kernel, the faults, and the primitives to write next."""

from __future__ import annotations

import functools
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from abstract_api.backend import DType, dtypes as dt
from abstract_api.backend.tracing import printable
from abstract_conformance._checks.collection import Check, has_kernel
from abstract_conformance._checks.fused_programs import PREFIXES
from abstract_conformance._checks.verdicts import Result, Status

Outcome = tuple[Check, Result]
Cells = dict[str, dict[DType | None, set[Status]]]
_FAULTS_SHOWN, _NAMES_SHOWN = 10, 3
_GRAVEST_FIRST = Status.FAILED, Status.KNOWN, Status.BLOCKED, Status.PASSED, Status.UNSUPPORTED

MARKS: dict[Status | None, str] = {
    Status.FAILED: "FAIL",
    Status.KNOWN: "known",
    Status.BLOCKED: "wait",
    Status.PASSED: "ok",
    Status.UNSUPPORTED: "n/a",
}


class Fault(NamedTuple):
    """The failures that are due to one op. The most direct is the first."""

    culprit: str
    failures: list[Outcome]


class Missing(NamedTuple):
    """A primitive that is yet to be written."""

    op: str
    dtypes: list[str]
    has_other_dtypes: bool
    needed_by: int
    """How many blocked checks need it."""
    unblocked: int
    """How many need no primitive but it and those that are listed before it."""


def worst(statuses: Collection[Status]) -> Status | None:
    """The gravest of these statuses."""
    return next((status for status in _GRAVEST_FIRST if status in statuses), None)


def short_name(dtype: DType) -> str:
    """The dtype as the heading of a column."""
    return {dt.bool: "bool", dt.bfloat16: "bf16"}.get(dtype, f"{dtype.name[0]}{dtype.bits}")


def as_text(text: str) -> str:
    """What a backend said, with escapes for all that a terminal or a file format would act on."""
    return "\n".join(map(printable, text.split("\n")))


def culprit_of(check: Check, result: Result) -> str:
    """The op or the check that a failure is listed under."""
    return result.culprit or check.subject


def _indirectness(failure: Outcome) -> tuple[bool, ...]:
    check, result = failure
    return check.subject != culprit_of(check, result), bool(result.needs), check.mode != "eager"


class Report:
    """The results of a backend's checks, summed up."""

    def __init__(self, backend: str, results: Sequence[Outcome]) -> None:
        self.results = results
        self.counts = Counter(result.status for _, result in results)
        self.backend = backend
        self._has_kernel = functools.cache(functools.partial(has_kernel, backend))
        self._needs = [result.needs for _, result in results if result.status is Status.BLOCKED]
        self.missing_dtypes = sorted({n.dtype for needs in self._needs for n in needs if not n.op})

    @property
    def is_unfinished(self) -> bool:
        """Whether so little can run that only the backend's own kernels are worth a row each."""
        return bool(self._needs)

    @functools.cached_property
    def faults(self) -> list[Fault]:
        """The failures by op. Those that were traced to a kernel lead, the widest first."""
        groups: dict[str, list[Outcome]] = defaultdict(list)
        for check, result in self.results:
            if result.status is Status.FAILED:
                groups[culprit_of(check, result)].append((check, result))
        faults = [Fault(op, sorted(group, key=_indirectness)) for op, group in groups.items()]
        return sorted(faults, key=lambda f: (not f.failures[0][1].culprit, -len(f.failures)))

    @functools.cached_property
    def kernels(self) -> Cells:
        """The backend's own kernels, and whatever failed. Only `eager` has to run for a pass."""
        cells: Cells = defaultdict(lambda: defaultdict(set))
        for check, result in self.results:
            status = result.status
            counts = check.mode == "eager" or status in (Status.FAILED, Status.KNOWN)
            held = status is not Status.UNSUPPORTED and str(check.dtype) not in self.missing_dtypes
            if status is Status.FAILED or (counts and held and self._has_kernel(check.subject)):
                cells[check.subject][check.dtype].add(status)
        return dict(sorted(cells.items()))

    @functools.cached_property
    def missing(self) -> list[Missing]:
        """The primitives that blocked checks need, the most needed first."""
        dtypes = defaultdict(set)
        for op, dtype in frozenset().union(*self._needs):
            dtypes[op].add(dt.as_dtype(dtype))
        waiting = [{need.op for need in needs if need.op} for needs in self._needs]
        counts = Counter(op for ops in waiting for op in ops)
        order = sorted(counts, key=lambda op: (-counts[op], op))
        last = Counter(max(map(order.index, ops), default=0) for ops in waiting)
        return [
            Missing(
                op,
                [dtype.name for dtype in dt.in_order(frozenset(dtypes[op]))],
                self._has_kernel(op),
                counts[op],
                sum(last[j] for j in range(i + 1)),
            )
            for i, op in enumerate(order)
        ]

    def describe_faults(self) -> str:
        """One failure of each op in full, up to a limit."""
        parts = []
        for culprit, ((check, result), *others) in self.faults[:_FAULTS_SHOWN]:
            parts.append(f"FAILED {check.name}: {result.detail}")
            if others:
                names = ", ".join(other.name for other, _ in others[:_NAMES_SHOWN])
                etc = ", ..." * (len(others) > _NAMES_SHOWN)
                parts.append(f"{len(others)} more failed through {culprit}: {names}{etc}")
        if rest := self.faults[_FAULTS_SHOWN:]:
            names = ", ".join(f"{fault.culprit} ({len(fault.failures)})" for fault in rest)
            parts.append(f"Also failed, and shown by -k or --json: {names}")
        return "\n\n".join(parts)

    def describe_unused(self) -> str:
        """The fusions and pairings that gave no kernel for any dtype, and why."""
        hooks: dict[str, list[Result]] = defaultdict(list)
        for check, result in self.results:
            if check.subject.startswith(PREFIXES):
                hooks[check.subject].append(result)
        # The reasons sort by how far a program got, and the furthest tells the most.
        return "\n".join(
            f"UNUSED in this run: {name}: {min(result.detail for result in results)}"
            for name, results in hooks.items()
            if all(result.status is Status.UNSUPPORTED for result in results)
        )

    def describe_gaps(self) -> str:
        """What the blocked checks wait for."""
        lines = [f"Checks blocked by what {self.backend} lacks: {len(self._needs)}"]
        if self.missing_dtypes:
            names = " and ".join(self.missing_dtypes)
            lines.append(f"Add {names} to its dtypes: every backend must hold bool and int64.")
        if self.missing:
            lines += ["", "needed by  unblocked  missing primitive"]
        for item in self.missing:
            where = f" for {', '.join(item.dtypes)}" if item.has_other_dtypes else ""
            lines.append(f"{item.needed_by:9}  {item.unblocked:9}  {item.op}{where}")
        if self.missing:
            lines.append("unblocked: the checks that can run with this one and those above it")
        return "\n".join(lines)

    def as_json(self) -> dict[str, object]:
        """All of it as plain data. Each fault's program is given once."""
        kernels = self.kernels if self.is_unfinished else {}
        return {
            **{status.name.lower(): self.counts[status] for status in Status},
            "kernels": {
                op: {str(dtype): _word(worst(statuses)) for dtype, statuses in row.items()}
                for op, row in kernels.items()
            },
            "missing_dtypes": self.missing_dtypes,
            "missing": [item._asdict() for item in self.missing],
            "faults": [
                {
                    "culprit": culprit,
                    "detail": failures[0][1].detail,
                    "checks": [check.name for check, _ in failures],
                }
                for culprit, failures in self.faults
            ],
            "checks": [
                {
                    "name": check.name,
                    "subject": check.subject,
                    "dtype": check.dtype and check.dtype.name,
                    "mode": check.mode,
                    "status": _word(result.status),
                    "detail": result.detail.partition("\n")[0],
                    "ulps": result.ulps and min(result.ulps, sys.float_info.max),
                }
                for check, result in self.results
            ],
        }


def _word(status: Status | None) -> str | None:
    return status and status.name.lower()
