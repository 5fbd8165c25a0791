"""The conformance suite: all of it op by op and under jit, and a sample under each executor."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from abstract_conformance._checks.collection import Check, collect
from abstract_conformance._checks.verdicts import Status
from abstract_conformance._runner.selection import sampled
from gpu_check.worker import Checks, Failed, Skipped

_COMPILED = "divide", "exp", "gelu", "layer_norm", "log_softmax", "max", "sum"


def checks(device: str) -> Checks:
    """The executors have stages of their own."""
    found = collect(f"torch:{device}", lambda name: not name.startswith("executor_"))
    return _named(sampled(found, None if device == "cuda" else 300, 0))


def replayed(device: str) -> Checks:
    found = collect(f"torch:{device}", lambda name: name.endswith("cuda_graph"), executors=True)
    return _named(sampled(found, 400 if device == "cuda" else 20, 0))


def compiled(device: str) -> Checks:
    """Only ops that training leans on, as each check compiles kernels for all its samples."""
    names = [f"{op}-{dtype}-torch.compile" for op in _COMPILED for dtype in ("float32", "bfloat16")]
    found = collect(f"torch:{device}", names.__contains__, executors=True)
    assert len(found) == len(names), "an op has been renamed"
    return _named(found if device == "cuda" else found[:1])


def _named(chosen: Sequence[Check]) -> Checks:
    return {check.name: partial(_run, check) for check in chosen}


def _run(check: Check) -> None:
    result = check.run()
    if result.status in (Status.UNSUPPORTED, Status.KNOWN):
        raise Skipped
    if result.status is not Status.PASSED:
        raise Failed(result.detail)
