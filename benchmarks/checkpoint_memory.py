"""How much a load adds to the peak memory of a fresh process, as a ratio to the weights.

It reads the kernel's figures from /proc, and so runs on Linux.
"""

from __future__ import annotations

import math
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

import abstract_api as ab
from harness.processes import memory

LIMIT = 1.3
BACKENDS = ["numpy", "torch:cpu"]
# The matrices of GPT-2. Its embedding alone is 31% of them, so one stray copy of it is a miss.
BLOCK = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
SHAPES = [(1024, 768), *BLOCK * 12, (50257, 768)]


def write_cases(folder: Path) -> dict[str, Path]:
    weights: dict[str, Any] = {f"{n:02}": np.ones(s, np.float32) for n, s in enumerate(SHAPES)}
    ab.save(folder / "single", weights)
    ab.save(folder / "sharded", weights, max_shard_bytes=100_000_000)
    ab.save(folder / "half", {k: x.astype(ab.bfloat16.numpy) for k, x in weights.items()})
    np.savez(folder / "weights.npz", **weights)
    return {
        "one file": folder / "single",
        "shards": folder / "sharded",
        "bfloat16": folder / "half",
        ".npz": folder / "weights.npz",
    }


def measure(path: str, backend: str) -> None:
    """Print the bytes of the weights, the resident bytes before the load, and the peak."""
    ab.zeros(1, device=backend)  # Importing the backend is no part of the load.
    before = memory("VmRSS")
    tensors = ab.load(path, device=backend).values()
    # Reading every element would bring in whatever a loader had only mapped.
    assert all(np.asarray(x).view(np.uint8).max() for x in tensors)
    print(sum(math.prod(x.shape) * x.dtype.bits // 8 for x in tensors), before, memory("VmHWM"))


def main() -> int:
    table = Table("checkpoint", "backend", "weights MB", "before MB", "peak MB", "ratio", box=None)
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for case, path in write_cases(Path(folder)).items():
            for backend in BACKENDS:
                output = subprocess.check_output([sys.executable, __file__, str(path), backend])
                weights, before, peak = map(int, output.split())
                ratio = (peak - before) / weights
                missed |= ratio > LIMIT
                sizes = (f"{size / 1e6:.0f}" for size in (weights, before, peak))
                table.add_row(case, backend, *sizes, f"{ratio:.3f}{' MISSED' * (ratio > LIMIT)}")
    Console(markup=False, width=100).print(table)
    print(f"Limit {LIMIT}. Python {platform.python_version()}, numpy {np.__version__}")
    return int(missed)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*sys.argv[1:])
    else:
        sys.exit(main())
