"""The GPU rows of benchmarks/compare.py. As there, a missed limit is reported and is no failure."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any

from gpu_check.worker import Checks
from harness import turns
from harness.rows import Row
from workloads import gpu
from workloads.training import transformer


def checks(device: str) -> Checks:
    if device == "cuda":
        rows = [dataclasses.replace(row, rounds=5) for row in gpu.rows()]
    else:
        small = gpu.rows(device, transformer.TINY)
        rows = [dataclasses.replace(row, rounds=1, turn_seconds=0.01) for row in small]
    return {row.name: partial(_figures, row) for row in rows}


def _figures(row: Row) -> list[dict[str, Any]]:
    return [dataclasses.asdict(figure) for figure in turns.run(row)]
