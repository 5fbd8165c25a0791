"""Finding the line of the user's code that called into the library."""

from __future__ import annotations

import functools
import sys
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple, Self

# Calls reach the library through these too.
_library_packages = {"abstract_api", "contextlib", "numpy"}


class SourceLine(NamedTuple):
    """A file and a line in it."""

    file: str
    line: int
    gradient_of: str | None = None
    """The op on this line whose gradient is being computed, if that is what is going on."""

    def __str__(self) -> str:
        note = f", in the gradient of {self.gradient_of}" if self.gradient_of else ""
        return f"{self.file}:{self.line}{note}"


ORIGIN: ContextVar[on_behalf_of | None] = ContextVar("abstract_api.origin", default=None)


class on_behalf_of:
    """Inside `with on_behalf_of(source):`, ops are attributed to that line.

    A loop may enter one once, and assign to `source` and `gradient_of` as it goes.
    """

    __slots__ = ("_token", "gradient_of", "source")

    def __init__(self, source: SourceLine | None) -> None:
        self.source = source
        self.gradient_of: str | None = None

    def __enter__(self) -> Self:
        self._token = ORIGIN.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        ORIGIN.reset(self._token)


def hide_frames(package: str) -> None:
    """Treat the top-level `package` as part of the library when naming the user's line."""
    _library_packages.add(package)
    is_library.cache_clear()


@functools.lru_cache(4096)
def is_library(module: object) -> bool:
    """Whether the module of this name is part of the library."""
    return str(module).partition(".")[0] in _library_packages


def is_asked_by_library() -> bool:
    """Whether the library called the caller, directly or by way of Python's own modules."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        module = frame.f_globals.get("__name__")
        # The library's weak dicts drop their entries under whatever frame happens to be running.
        if is_library(module) or module == "weakref":
            return True
        if str(module).partition(".")[0] not in sys.stdlib_module_names:
            return False
        frame = frame.f_back
    return False


def user_line(skip: int = 0) -> SourceLine:
    """The innermost line on the stack that is not the library's.

    Looking at a frame is costly, so a caller may say how many to `skip`, its own included.
    """
    # This runs for every recorded op, and `tuple.__new__` spares a call in Python.
    origin = ORIGIN.get()
    if origin is not None and (source := origin.source) is not None:
        name = origin.gradient_of
        return source if name is None else tuple.__new__(SourceLine, (source[0], source[1], name))
    frame: FrameType | None = sys._getframe(skip + 1)
    while frame is not None:
        if not is_library(frame.f_globals.get("__name__")):
            return tuple.__new__(SourceLine, (frame.f_code.co_filename, frame.f_lineno, None))
        frame = frame.f_back
    return SourceLine("<unknown>", 0)
