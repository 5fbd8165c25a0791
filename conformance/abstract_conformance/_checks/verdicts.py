"""Running one trial on a backend, and finding the kernel that blocks it or fails it."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import abstract_api as ab
from abstract_api.backend import OPS
from abstract_api.rtti import isa
from abstract_conformance._checks.locations import defined_at, raised_at
from abstract_conformance._checks.modes import Target, is_gap
from abstract_conformance._checks.probe import REQUIRED_DTYPES, Need, Probe, is_required
from abstract_conformance._checks.watch import CONVERSIONS, WATCH, Suspect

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
    ulps: float | None = None
    """The largest error in a float that was compared."""
    seconds: float = 0


def blocked(needs: frozenset[Need]) -> Result:
    """The result of a check that cannot run without these."""
    return Result(Status.BLOCKED, f"needs {_names(needs)}", needs)


def _names(needs: frozenset[Need]) -> str:
    return ", ".join(sorted({need.op or f"the dtype {need.dtype}" for need in needs}))


def judge(target: Target, trial: Trial, op: str | None = None) -> Result:
    """Run a trial. The kernel of `op` is tested even if the trial is blocked by others."""
    has_kernels = not (target.traces or isa(target.host, ab.ParallelContext))
    if has_kernels and (WATCH.deadly or WATCH.tell) and (refusal := _before_dying(target, trial)):
        return refusal
    WATCH.entering(None)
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


def judge_executor(target: Target, trial: Callable[[str, Target], object], executor: str) -> Result:
    """Kernels are looked into only if the trial also fails without the executor."""
    if (WATCH.deadly or WATCH.tell) and (
        refusal := _before_dying(target, functools.partial(trial, "python"))
    ):
        return refusal
    WATCH.entering(None)
    try:
        trial(executor, target)
    except Exception as error:
        without = judge(target, functools.partial(trial, "python"))
        return _failed(error) if without.status is Status.PASSED else without
    return Result(Status.PASSED)


def _before_dying(target: Target, trial: Trial) -> Result | None:
    """Fail a trial that needs a deadly kernel. After a crash, run each of its kernels alone."""
    probe, _ = rehearse(target, trial)
    if deadly := next(filter(WATCH.is_deadly, probe.suspects), None):
        detail = f"not run, as the process has crashed or hung before\n{place_of(deadly)}"
        # With a need, it is listed after the check that did run.
        return Result(
            Status.FAILED, detail, culprit=deadly.op, needs=frozenset([Need(*map(str, deadly))])
        )
    for op in (CONVERSIONS, *probe.usable) if WATCH.tell else ():
        rehearse(target, trial, op)
    return None


def place_of(suspect: Suspect) -> str:
    """Where a failure was, as in "in the kernel of exp, on float32"."""
    return f"in {'the kernel of ' * (suspect.op != CONVERSIONS)}{suspect.op}, on {suspect.dtype}"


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
    """The result of a trial that met a missing kernel or dtype."""
    if _is_optional(gap):
        return Result(Status.UNSUPPORTED, str(gap))
    probe, error = rehearse(target, trial)
    if error is not None and is_gap(error) and _is_optional(error):
        return Result(Status.UNSUPPORTED, str(error).replace(probe.name, target.host.name))
    needs = frozenset([Need(gap.op, str(gap.dtype)), *probe.needs])
    if error is None and op in probe.usable and (fault := _fault_of(op, target, trial)):
        note = f"\nNumPy stood in for {_names(needs)}"
        return _bad_conversion(target, trial) or fault._replace(
            detail=fault.detail + note, needs=needs
        )
    return blocked(needs)


def _is_optional(gap: ab.errors.UnsupportedError) -> bool:
    if gap.op is None:
        return gap.dtype not in {dtype.name for dtype in REQUIRED_DTYPES}
    return gap.op not in OPS or not is_required(OPS[gap.op])


def _blame(target: Target, trial: Trial, error: Exception) -> Result:
    """Find the kernel that fails the trial when NumPy's are used for all others."""
    if fault := _bad_conversion(target, trial):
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


def _bad_conversion(target: Target, trial: Trial) -> Result | None:
    """Whether some array of the trial does not survive going to the backend and back."""
    probe, _ = rehearse(target, trial, CONVERSIONS)
    if probe.bad_conversion is None:
        return None
    suspect, error = probe.bad_conversion
    where = raised_at(error) or probe.conversions_at
    detail = f"{_describe(error)}\n{place_of(suspect)}: {where}"
    return Result(Status.FAILED, detail, culprit=CONVERSIONS)


def _failed(error: Exception) -> Result:
    where = raised_at(error)
    return Result(Status.FAILED, _describe(error) + (f"\nat {where}" if where else ""))


def _describe(error: Exception) -> str:
    if type(error) is AssertionError and error.args:
        return str(error)
    return f"{type(error).__name__}: {error}"
