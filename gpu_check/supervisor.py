"""The other end of a worker, which turns its crash or hang into the failure of one check."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpu_check.worker import Outcome

_GRACE_SECONDS, _POLL_SECONDS = 1.0, 0.2
_LOG_BYTES = 6000


@dataclass(frozen=True)
class Launch:
    """What all the workers of a run share."""

    device: str
    environment: Mapping[str, str]
    stopping: threading.Event = field(default_factory=threading.Event)


class Lost(Exception):
    """The process has died, or has not answered in time."""


class Worker:
    """A process. Its owner must `close` it."""

    def __init__(self, source: str, launch: Launch) -> None:
        self._stopping = launch.stopping
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - see `close`
        self._process = subprocess.Popen(
            # -P keeps another checkout in the current folder from being imported.
            [sys.executable, "-P", "-m", "gpu_check.worker", source, launch.device],
            env=launch.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            process_group=0,  # So that its compilers can be ended with it.
        )

    def names(self, seconds: float) -> list[str]:
        """The names of its checks, once it has started."""
        return list(self._answer(seconds))

    def run(self, name: str, seconds: float) -> Outcome:
        assert self._process.stdin is not None
        self._log.truncate(self._log.seek(0))  # The process shares the position.
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps([name, seconds]).encode() + b"\n")
        try:
            outcome = Outcome(*self._answer(seconds))
        except Lost as lost:
            return Outcome("failed", str(lost), is_fatal=True)
        if outcome.is_fatal:  # CUDA prints which assert it was.
            return outcome._replace(detail=f"{outcome.detail}\n{self._printed()}")
        return outcome

    def _printed(self) -> str:
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
        return self._log.read().decode(errors="replace")

    def _answer(self, seconds: float) -> Any:
        assert self._process.stdout is not None
        pipe, line, deadline = self._process.stdout, b"", time.monotonic() + seconds
        while time.monotonic() < deadline + _GRACE_SECONDS and not self._stopping.is_set():
            if select.select([pipe], [], [], _POLL_SECONDS)[0]:
                if not (more := pipe.read(1 << 16)):
                    break
                if (line := line + more).endswith(b"\n"):
                    return json.loads(line)
        if self._stopping.is_set():
            raise Lost("the run was interrupted")
        what = f"no answer in {seconds:.0f} s" if time.monotonic() >= deadline else self._death()
        raise Lost(f"{self._printed()}\n{what}".strip())

    def _death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS)
        status = self._process.returncode
        how = signal.strsignal(-status) if status and status < 0 else f"status {status}"
        return f"the process died ({how})"

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # A process that is stuck in the driver cannot be killed.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(3 * _GRACE_SECONDS)
        for file in (self._process.stdin, self._process.stdout, self._log):
            assert file is not None
            file.close()
