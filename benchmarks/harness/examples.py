"""The scripts in examples/, as modules."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from typing import Any

EXAMPLES = str(Path(__file__).parents[2] / "examples")


def example(name: str) -> Any:
    """The module of a script in examples/."""
    if EXAMPLES not in sys.path:
        sys.path.append(EXAMPLES)
    return importlib.import_module(name)
