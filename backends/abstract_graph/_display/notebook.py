"""What a notebook shows for a function."""

from __future__ import annotations

import itertools
import shutil
import subprocess

from abstract_api.backend import AbstractFunction
from abstract_graph._display.dot import to_dot
from abstract_graph._display.text import text_lines

_MOST_LINES = 400
_PATIENCE = 10  # Seconds.


def picture(function: AbstractFunction) -> str | None:
    """The graph as SVG. None if Graphviz is missing or fails, or the graph is too large to read."""
    program = shutil.which("dot")
    if program is None or len(_first_lines(function)) > _MOST_LINES:
        return None
    source = to_dot(function).encode()
    try:
        done = subprocess.run(
            [program, "-Tsvg"], input=source, capture_output=True, timeout=_PATIENCE, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace") or None


def excerpt(function: AbstractFunction) -> str:
    """The text form, cut off where it would swamp the page."""
    lines = _first_lines(function)
    if len(lines) > _MOST_LINES:
        lines[-1] = "... (print the function to see the rest)"
    return "\n".join(lines)


def _first_lines(function: AbstractFunction) -> list[str]:
    return list(itertools.islice(text_lines(function), _MOST_LINES + 1))
