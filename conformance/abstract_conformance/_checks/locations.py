"""Finding the line of a backend's source that a failure is about."""

from __future__ import annotations

import functools
import inspect
import itertools
import linecache
import sys
import traceback
from pathlib import Path
from types import FrameType

_LIBRARY = ("abstract_api", "abstract_conformance", "abstract_graph", "")


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__") or "").partition(".")[0]


def _is_authors(package: str) -> bool:
    return package not in (*_LIBRARY, "numpy", "mpmath", "builtins", *sys.stdlib_module_names)


def _line(path: str, number: int) -> str:
    return f"{path}:{number}: {linecache.getline(path, number).strip()}"


def raised_at(error: Exception) -> str | None:
    """The author's last line before an error, if it was raised in what the library had called."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    called = itertools.takewhile(lambda entry: _package(entry[0]) not in _LIBRARY, frames)
    own = [(frame, number) for frame, number in called if _is_authors(_package(frame))]
    for frame, number in own:
        # An installed package is a framework, unless it is the one that the library called.
        is_installed = "site-packages" in Path(frame.f_code.co_filename).parts
        if not is_installed or _package(frame) == _package(own[-1][0]):
            return _line(frame.f_code.co_filename, number)
    return None


def defined_at(function: object) -> str:
    """Where a kernel or a method is defined, or for one that is not the author's, its name."""
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(inspect.unwrap(function) if callable(function) else None, "__code__", None)
    if code is None or not _is_authors(str(function.__module__).partition(".")[0]):
        return f"it is {getattr(function, '__name__', None) or function!r}"
    return _line(code.co_filename, code.co_firstlineno)
