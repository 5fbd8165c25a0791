"""What an eager op on 16 floats costs, as a ratio to the same op on the backend's own arrays."""

from __future__ import annotations

import platform
import statistics
import sys
import timeit
from typing import Any, NamedTuple

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

import abstract_api as ab

ROUNDS, CALLS = 41, 2000
LIMITS = {"numpy": 5.0, "torch:cpu": 2.5}
ARITHMETIC = ["x + y", "xp.multiply(x, y)", "x * 2.0", "x < y", "xp.tanh(x)", "x @ y", "x.sum()"]
# NumPy makes a view faster than Python can wrap one. A miss on these is shown, but does not fail.
VIEWS = ["x.reshape(4, 4)", "x[1:5]"]


class Timing(NamedTuple):
    raw: float
    ours: float
    ratios: list[float]
    """The quartiles."""


def measure(code: str, raw: dict[str, Any], ours: dict[str, Any]) -> Timing:
    """Time the two in turns, so that a change in the machine's speed touches both alike."""
    np.testing.assert_allclose(np.asarray(eval(code, ours)), np.asarray(eval(code, raw)), rtol=1e-6)
    timers = [timeit.Timer(code, globals=scope) for scope in (raw, ours)]
    rounds = [[timer.timeit(CALLS) / CALLS for timer in timers] for _ in range(ROUNDS)]
    medians = (statistics.median(column) for column in zip(*rounds, strict=True))
    return Timing(next(medians), next(medians), statistics.quantiles([b / a for a, b in rounds]))


def main() -> int:
    x, y = np.random.default_rng(0).random((2, 16), dtype=np.float32)
    peers: dict[str, dict[str, Any]] = {
        "numpy": {"xp": np, "x": x, "y": y},
        "torch:cpu": {"xp": torch, "x": torch.from_numpy(x), "y": torch.from_numpy(y)},
    }
    table = Table("backend", "op", "raw ns", "ours ns", "ratio", "quartiles", "limit", box=None)
    missed = False
    for backend, raw in peers.items():
        ours = {"xp": ab, "x": ab.asarray(x, device=backend), "y": ab.asarray(y, device=backend)}
        for code in ARITHMETIC + VIEWS:
            timing = measure(code, raw, ours)
            low, median, high = timing.ratios
            over = median > LIMITS[backend]
            missed |= over and code in ARITHMETIC
            limit = f"{LIMITS[backend]} {'MISSED' if over else 'ok'}"
            times = f"{timing.raw * 1e9:.0f}", f"{timing.ours * 1e9:.0f}"
            table.add_row(backend, code, *times, f"{median:.2f}", f"{low:.2f}-{high:.2f}", limit)
    Console(markup=False, width=100).print(table)
    print(f"Python {platform.python_version()}, numpy {np.__version__}, torch {torch.__version__}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
