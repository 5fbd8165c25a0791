"""The stages, and how the time and the cores are shared among them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    name: str
    source: str
    """As "module:function". The function takes "cuda" or "cpu", and gives the checks by name."""
    processes: int = 1
    """The most that it may use. Each takes seconds to start CUDA."""
    check_seconds: float = 180
    """After this long, one check is taken to hang. The first to compile is the slowest."""
    is_isolated: bool = False
    """Whether each check gets a new process."""
    only: str = ""
    """What a check's name must hold, for it to be run."""


SECONDS = {"cuda": 465, "cpu": 900}
"""A GPU has a little under eight minutes. A rehearsal may share its cores with other work."""
SHARE_FOR_BENCHMARKS = 0.35
"""The benchmarks' share of the time, even if the other stages have not finished."""

MACHINE = Stage("machine", "gpu_check.stages.machine:checks")
# Of 16 cores the suite starts with 5, and takes the others as they come free.
SIDE_BY_SIDE = [
    Stage("executors", "gpu_check.stages.executors:checks", processes=3),
    Stage("suite", "gpu_check.stages.suite:checks", processes=12, check_seconds=60),
    Stage("suite-replayed", "gpu_check.stages.suite:replayed", check_seconds=60),
    Stage("training", "gpu_check.stages.training:checks"),
    Stage("formulas", "gpu_check.stages.formulas:checks", check_seconds=60),
    Stage("collectives", "gpu_check.stages.collectives:checks", check_seconds=60),
    Stage("differences", "gpu_check.stages.differences:checks", processes=2),
    Stage("suite-compiled", "gpu_check.stages.suite:compiled", processes=2),
]
BENCHMARKS = Stage("benchmarks", "gpu_check.stages.benchmarks:checks", is_isolated=True)
