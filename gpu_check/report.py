"""What has been found so far, as a JSON file and as a few lines for the terminal."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpu_check.plan import BENCHMARKS, MACHINE, Stage
from gpu_check.worker import Outcome

_MOST_SHOWN, _MOST_CHARACTERS = 5, 6000


@dataclass
class Progress:
    """The progress of one stage."""

    began: float | None = None
    ended: float | None = None
    waiting: dict[str, None] | None = None
    """The names that have no outcome yet, in order. None until a worker has listed them."""
    passed: int = 0
    skipped: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    findings: dict[str, Any] = field(default_factory=dict)
    costs: dict[str, float] = field(default_factory=dict)

    @property
    def verdict(self) -> str:
        if self.failures:
            return "failed"
        return "not run" if self.waiting is None else "unfinished" if self.waiting else "passed"

    @property
    def seconds(self) -> float:
        return 0 if self.began is None else (self.ended or time.monotonic()) - self.began

    def content(self) -> dict[str, Any]:
        slowest = sorted(self.costs, key=self.costs.__getitem__, reverse=True)[:_MOST_SHOWN]
        return {
            "verdict": self.verdict,
            "seconds": round(self.seconds, 1),
            "passed": self.passed,
            "skipped": self.skipped,
            "failures": self.failures,
            "not_run": list(self.waiting or ()),
            "slowest": {name: round(self.costs[name], 1) for name in slowest},
            "findings": self.findings,
        }

    def __str__(self) -> str:
        return (
            f"{self.verdict:10} {self.seconds:4.0f} s: {self.passed} passed, {len(self.failures)} "
            f"failed, {self.skipped} skipped, {len(self.waiting or ())} not run"
        )


class Report:
    """Any thread may add to it."""

    def __init__(self, path: Path, device: str, stages: Sequence[Stage]) -> None:
        self.stages = {stage.name: Progress() for stage in stages}
        self._path, self._began, self._lock = path, time.monotonic(), threading.RLock()
        only = next((stage.only for stage in stages if stage.only), None)
        self._heading = {"device": device, "date": time.strftime("%F %T %z"), "only": only}
        self.write()

    @property
    def has_passed(self) -> bool:
        """A run whose filter matches no check has shown nothing."""
        has_checked = any(p.passed for name, p in self.stages.items() if name != MACHINE.name)
        return has_checked and all(p.verdict == "passed" for p in self.stages.values())

    def begin(self, stage: str) -> None:
        with self._lock:
            progress = self.stages[stage]
            progress.began, progress.ended = progress.began or time.monotonic(), None

    def expect(self, stage: str, names: Sequence[str]) -> None:
        with self._lock:
            self.stages[stage].waiting = dict.fromkeys(names)

    def add(self, stage: str, name: str | None, outcome: Outcome, seconds: float) -> None:
        """The outcome of a check, or with None, of starting a worker."""
        with self._lock:
            progress, name = self.stages[stage], name or "starting a process"
            (progress.waiting or {}).pop(name, None)
            progress.costs[name] = seconds
            progress.passed += outcome.status == "passed"
            progress.skipped += outcome.status == "skipped"
            if outcome.status == "failed":
                progress.failures[name] = _shortened(outcome.detail)
            elif outcome.detail is not None:
                progress.findings[name] = outcome.detail

    def end(self, stage: str) -> None:
        with self._lock:
            self.stages[stage].ended = time.monotonic()
            print(f"{stage:15} {self.stages[stage]}", flush=True)
            self.write()

    def write(self) -> None:
        """Replace the file in one step, so that a kill leaves a whole one."""
        with self._lock:
            content = {
                "verdict": "passed" if self.has_passed else "failed",
                **self._heading,
                "seconds": round(time.monotonic() - self._began, 1),
                "stages": {name: progress.content() for name, progress in self.stages.items()},
            }
            draft = self._path.with_name(f"{self._path.name}.part")
            draft.write_text(json.dumps(content, indent=1) + "\n")
            draft.replace(self._path)

    def summary(self) -> str:
        lines = [""]
        for stage, progress in self.stages.items():
            if progress.verdict != "passed":
                lines.append(f"{stage:15} {progress}")
            for name, detail in list(progress.failures.items())[:_MOST_SHOWN]:
                lines.append(f"    {name}: {_gist(detail):.200}")
            for found in progress.findings.values():
                if stage == MACHINE.name:
                    lines.append(", ".join(f"{key} {value}" for key, value in found.items()))
                elif stage == BENCHMARKS.name:
                    lines += map(_ratio, found)
        verdict, seconds = "PASSED" if self.has_passed else "FAILED", time.monotonic() - self._began
        return "\n".join([*lines, f"{verdict} in {seconds:.0f} s. The report is {self._path}."])


def _shortened(detail: str) -> str:
    half = _MOST_CHARACTERS // 2
    return detail if len(detail) <= 2 * half else f"{detail[:half]}\n...\n{detail[-half:]}"


def _gist(detail: str) -> str:
    """The error of a traceback, why a process was lost, or else the first line."""
    lines = detail.strip().splitlines() or [""]
    if lines[0].startswith("Traceback"):
        rest = [line for line in lines[1:] if line and not line.startswith(" ")]
        return " ".join(rest)
    return lines[-1] if lines[-1].startswith(("no answer", "the process died")) else lines[0]


def _ratio(figure: dict[str, Any]) -> str:
    limit = "" if figure["limit"] is None else f", limit {figure['limit']:g}"
    return (
        f"{figure['row']} on {figure['ours']}: {figure['our_cost'] * 1e3:.3g} ms, "
        f"{figure['ratio']:.2f} x {figure['peer']}{limit}"
    )
