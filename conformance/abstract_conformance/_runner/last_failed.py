"""Which checks failed when they were last run, for `--last-failed`."""

from __future__ import annotations

import contextlib
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

from abstract_api.backend import cache_folder
from abstract_api.errors import ArgumentError
from abstract_conformance._checks.verdicts import Status
from abstract_conformance._runner.report import Outcome
from abstract_conformance._runner.running import Request


def _file(request: Request) -> Path | None:
    folder, name = cache_folder("conformance"), urllib.parse.quote(request.backend, safe="")
    return folder and folder / f"{name}{'.executors' * request.executors}.txt"


def read(request: Request) -> frozenset[str]:
    """The names of the checks that failed. Raises if the backend has not been run."""
    path = _file(request)
    if path is None or not path.exists():
        raise ArgumentError(
            f"--last-failed: no run of {request.backend} is on record. Run without it first, "
            "and do not set ABSTRACT_API_CACHE to nothing."
        )
    return frozenset(path.read_text(encoding="utf-8", errors="replace").splitlines())


def update(request: Request, results: Sequence[Outcome], is_all: bool) -> None:
    """Record the failures. Unless the run `is_all`, a check that it left out keeps its record."""
    with contextlib.suppress(OSError):
        if path := _file(request):
            names = set(read(request) if path.exists() and not is_all else ())
            names -= {check.name for check, _ in results}
            names |= {c.name for c, r in results if r.status in (Status.FAILED, Status.BLOCKED)}
            path.write_text("".join(f"{name}\n" for name in sorted(names)), encoding="utf-8")
