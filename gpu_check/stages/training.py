"""A transformer learns on the device as it does on the CPU in float32."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gpu_check.stages.cases import cases
from gpu_check.worker import Checks
from workloads import gpu
from workloads.training import transformer

STEPS = 12
SIZES = {"cuda": transformer.SIZE, "cpu": transformer.Size(2, 16, 32, 2, 1, 64)}
TOLERANCES = {"float32": (1e-3, 0.02), "mixed bfloat16": (0.02, gpu.MIXED_TOLERANCE)}
"""For each step's loss, and for the change in all parameters relative to its norm."""


def checks(device: str) -> Checks:
    return cases(device, training_follows_the_cpu, TOLERANCES, [None, "cuda_graph"])


def _trained(size: transformer.Size, device: str, **options: Any) -> tuple[list[float], Any]:
    contestant = gpu.as_a_whole(lambda: transformer.ours(size, f"torch:{device}", **options))
    losses = []
    for _ in range(STEPS):
        contestant.measure(1)
        results = contestant.results()
        losses.append(results["loss"])
    return losses, results["parameters"]


_reference = functools.cache(_trained)


def training_follows_the_cpu(device: str, precision: str, executor: str | None) -> dict[str, Any]:
    expected_losses, expected = _reference(SIZES[device], "cpu")
    losses, found = _trained(SIZES[device], device, mixed=precision != "float32", executor=executor)
    distance = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    for_loss, for_change = TOLERANCES[precision]
    np.testing.assert_allclose(losses, expected_losses, rtol=for_loss)
    assert losses[-1] < 0.95 * losses[0], f"it did not learn: {losses}"
    assert distance < for_change, f"the parameters differ by {distance:.3g} of their change"
    return {"last loss": losses[-1], "on the CPU": expected_losses[-1], "distance": distance}
