"""Running one trial on a backend, and finding the kernel that blocks it or fails it."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import abstract_api as ab
from abstract_api.backend import OPS, dtypes as dt
from abstract_api.rtti import isa
from abstract_conformance._checks.compare import require, require_equal
from abstract_conformance._checks.locations import defined_at, raised_at
from abstract_conformance._checks.modes import Target, is_gap
from abstract_conformance._checks.probe import REQUIRED_DTYPES, Need, Probe, is_required
from abstract_conformance._samples.inputs import ordinary

CONVERSIONS = "from_numpy and to_numpy"
Trial = Callable[[Target], object]
"""Raises if it fails. It gives a true value if it saw a result that is a view of an input."""


class Status(enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    BLOCKED = "blocked"
    UNSUPPORTED = "unsupported"
    KNOWN = "known to fail"


class Result(NamedTuple):
    status: Status
    detail: str = ""
    needs: frozenset[Need] = frozenset()
    """All that the backend lacks to run the check by itself."""
    culprit: str | None = None
    """The op whose kernel is enough to fail the check, or `CONVERSIONS`."""


def blocked(needs: frozenset[Need]) -> Result:
    """The result of a check that cannot run without these."""
    return Result(Status.BLOCKED, f"needs {_names(needs)}", needs)


def _names(needs: frozenset[Need]) -> str:
    return ", ".join(sorted({need.op or f"the dtype {need.dtype}" for need in needs}))


def judge(target: Target, trial: Trial, op: str | None = None) -> Result:
    """Run a trial. The kernel of `op` is tested even if the trial is blocked by others."""
    try:
        saw_view = trial(target)
    except Exception as error:
        if target.traces or (isa(target.host, ab.ParallelContext) and not is_gap(error)):
            return _failed(error)  # No kernel of its own is to blame.
        return _stopped(target, trial, error, op) if is_gap(error) else _blame(target, trial, error)
    # A decomposition may give a view where a kernel may not, so it matters which one ran.
    if saw_view and op and op in OPS and not OPS[op].may_alias and target.host.buffers is not None:
        return _fault_of(op, target, trial) or Result(Status.PASSED)
    return Result(Status.PASSED)


def rehearse(
    target: Target, trial: Trial, on_trial: str | None = None
) -> tuple[Probe, Exception | None]:
    """Run a trial on a probe of the backend. Gives the probe, and what was raised."""
    probe = Probe(target.host, on_trial)
    try:
        trial(replace(target, host=probe))
    except Exception as error:
        return probe, error
    return probe, None


def _stopped(
    target: Target, trial: Trial, gap: ab.errors.UnsupportedError, op: str | None
) -> Result:
    if _is_optional(gap):
        return Result(Status.UNSUPPORTED, str(gap))
    probe, error = rehearse(target, trial)
    if error is not None and is_gap(error) and _is_optional(error):
        return Result(Status.UNSUPPORTED, str(error).replace(probe.name, target.host.name))
    needs = frozenset([Need(gap.op, str(gap.dtype)), *probe.needs])
    if error is None and op in probe.usable and (fault := _fault_of(op, target, trial)):
        note = f"\nNumPy stood in for {_names(needs)}"
        return _bad_conversion(target) or fault._replace(detail=fault.detail + note, needs=needs)
    return blocked(needs)


def _is_optional(gap: ab.errors.UnsupportedError) -> bool:
    if gap.op is None:
        return gap.dtype not in {dtype.name for dtype in REQUIRED_DTYPES}
    return gap.op not in OPS or not is_required(OPS[gap.op])


def _blame(target: Target, trial: Trial, error: Exception) -> Result:
    """Find the kernel that fails the trial when NumPy's are used for all others."""
    if fault := _bad_conversion(target):
        return fault
    probe, without_any = rehearse(target, trial)
    if without_any is None or is_gap(without_any):
        for op in probe.usable:
            if fault := _fault_of(op, target, trial):
                return fault
    return _failed(error)


def _fault_of(op: str, target: Target, trial: Trial) -> Result | None:
    probe, error = rehearse(target, trial, op)
    if error is None or is_gap(error) or op not in probe.usable:
        return None
    where = raised_at(error) or defined_at(probe.usable[op])
    return Result(Status.FAILED, f"{_describe(error)}\nin the kernel of {op}: {where}", culprit=op)


def _bad_conversion(target: Target) -> Result | None:
    host = target.host
    for dtype in dt.in_order(host.dtypes):
        given = ordinary((2, 3), dtype)
        try:
            back = host.to_numpy(ab.asarray(given.copy(), device=host).handle.native)  # type: ignore[attr-defined]
            require(isinstance(back, np.ndarray), f"to_numpy returned {type(back).__name__}")
            require_equal(back.dtype, given.dtype, "after a round trip, the dtype")
            require_equal(back.tolist(), given.tolist(), "after a round trip, the array")
        except Exception as error:
            where = raised_at(error) or defined_at(getattr(host, "from_numpy", host.constant))
            detail = f"{_describe(error)}\nin {CONVERSIONS}, on {dtype}: {where}"
            return Result(Status.FAILED, detail, culprit=CONVERSIONS)
    return None


def _failed(error: Exception) -> Result:
    where = raised_at(error)
    return Result(Status.FAILED, _describe(error) + (f"\nat {where}" if where else ""))


def _describe(error: Exception) -> str:
    if type(error) is AssertionError and error.args:
        return str(error)
    return f"{type(error).__name__}: {error}"
