"""The last tier: whole models, against results that torch computed in float64."""

from __future__ import annotations

import functools
import json
from importlib import resources
from typing import Any

import numpy as np

import abstract_api as ab
from abstract_conformance._checks.compare import require
from abstract_conformance._checks.modes import Target
from abstract_conformance._samples.models import MODELS, summary

_TOLERANCE = 1e-3
"""As a share of the largest element. float32 itself is over ten times better."""


@functools.cache
def _references() -> dict[str, dict[str, Any]]:
    path = resources.files("abstract_conformance._samples").joinpath("model_results.json")
    return json.loads(path.read_text("utf-8"))  # type: ignore[no-any-return]


def run_model(name: str, mode: str, target: Target) -> None:
    """`mode` is "eager", "traced", or the name of an executor."""
    executor = mode if mode in target.host.executor_names() else None
    with target.host:
        step, state = MODELS[name](1)
        if mode != "eager":
            step = ab.jit(step, donate_argnums=0, executor=executor)
        found = summary(step, state)
    for key, expected in _references()[name].items():
        error = np.max(abs(found[key] - expected)) / np.max(np.abs(expected))
        require(
            error <= _TOLERANCE,
            f"its {key} is off by {error:.2g} of its size, where {_TOLERANCE} is allowed\n"
            f"got {found[key].ravel()[:4].tolist()}, expected {np.ravel(expected)[:4].tolist()}",
        )


def program(name: str, backend: str) -> str:
    """A program that runs the model, to reproduce a failure."""
    return (
        "import abstract_api as ab\nfrom abstract_conformance.shorthand import model\n"
        f"step, state = model({name!r})\n"
        f'print(ab.compare(step, state, on=["numpy", {backend!r}]))'
    )
