"""A process that runs the checks of one stage, as they are asked for.

It first writes the names of the checks. Then for each line `[name, seconds]` that it reads, it
writes an `Outcome`. All are JSON.
"""

from __future__ import annotations

import faulthandler
import gc
import json
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Checks = dict[str, Callable[[], Any]]
"""A check fails by raising. What it returns, if not None, goes into the report."""


class Skipped(Exception):
    """The check does not apply to this device."""


class Failed(Exception):
    """The message says it all, and needs no traceback."""


class Outcome(NamedTuple):
    status: Literal["passed", "skipped", "failed"]
    detail: Any = None
    is_fatal: bool = False
    """Whether the process can run no more checks."""


def _wait_for_device() -> None:
    """A GPU reports a fault late, and the next check must not be blamed for it."""
    if (library := sys.modules.get("abstract_api")) is not None:
        library.synchronize()


def _outcome_of(check: Callable[[], Any]) -> Outcome:
    try:
        found = check()
        _wait_for_device()
        return Outcome("passed", found)
    except Skipped:
        return Outcome("skipped")
    except Exception as error:
        detail = str(error) if isinstance(error, Failed) else traceback.format_exc()
    try:
        _wait_for_device()
    except Exception:  # After a device assert, every call to CUDA fails.
        return Outcome("failed", detail, is_fatal=True)
    return Outcome("failed", detail)


def serve(source: str, device: str) -> None:
    # Whatever a library prints goes to the log, and not among the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    faulthandler.enable()
    checks: Checks = pkgutil.resolve_name(source)(device)
    gc.freeze()  # Each capture of a CUDA graph sets off a full collection.
    print(json.dumps(list(checks)), file=answers, flush=True)
    for line in sys.stdin:
        name, seconds = json.loads(line)
        # This shows where it hangs, and ends it even if the supervisor has been killed.
        faulthandler.dump_traceback_later(seconds, exit=True)
        outcome = _outcome_of(checks[name])
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(outcome), file=answers, flush=True)


if __name__ == "__main__":
    # The stages import this module by name, and must raise the classes that it catches.
    from gpu_check import worker

    worker.serve(*sys.argv[1:])
