"""Finding the line of the user's code that called into the library."""

from __future__ import annotations

import functools
import sys
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple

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


_origin: ContextVar[SourceLine | None] = ContextVar("abstract_api.origin", default=None)


class on_behalf_of:
    """Inside `with on_behalf_of(source):`, ops are put down to that line."""

    __slots__ = ("_source", "_token")

    def __init__(self, source: SourceLine | None) -> None:
        self._source = source

    def __enter__(self) -> None:
        self._token = _origin.set(self._source)

    def __exit__(self, *exception: object) -> None:
        _origin.reset(self._token)


def hide_frames(package: str) -> None:
    """Treat the top-level `package` as part of the library when naming the user's line."""
    _library_packages.add(package)
    is_library.cache_clear()


@functools.lru_cache(4096)
def is_library(module: object) -> bool:
    """Whether the module of this name is part of the library."""
    return str(module).partition(".")[0] in _library_packages


def user_line() -> SourceLine:
    """The innermost line on the stack that is not the library's."""
    if origin := _origin.get():
        return origin
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not is_library(frame.f_globals.get("__name__")):
            return SourceLine(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return SourceLine("<unknown>", 0)
