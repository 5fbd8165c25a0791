"""Whether the device can be used at all, and the card and versions for the report."""

from __future__ import annotations

import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import torch

import abstract_api as ab
from gpu_check.worker import Checks, Failed


def checks(device: str) -> Checks:
    return {"versions": lambda: versions(device)}


def versions(device: str) -> dict[str, object]:
    if device == "cuda" and not torch.cuda.is_available():
        raise Failed(f"torch {torch.__version__} finds no CUDA device. Rehearse with --device cpu.")
    assert ab.jit(ab.sum)(ab.ones(3, device=f"torch:{device}")).item() == 3
    libraries = "triton", "numpy", "scipy", "optree"
    return {
        "card": torch.cuda.get_device_name() if device == "cuda" else None,
        "driver": _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "cores": len(os.sched_getaffinity(0)),
        "Python": platform.python_version(),
        "abstract_api": ab.__version__,
        "commit": _first_line("git", "-C", str(Path(__file__).parent), "describe", "--always"),
        "torch": torch.__version__,
        "CUDA": torch.version.cuda,
        "cuDNN": torch.backends.cudnn.version() if device == "cuda" else None,  # type: ignore[no-untyped-call]
        **{n: next((d.version for d in metadata.distributions(name=n)), None) for n in libraries},
    }


def _first_line(*command: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.partition("\n")[0]
