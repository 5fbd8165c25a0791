"""Finding the line of the user's code that called into the library."""

from __future__ import annotations

import sys
from types import FrameType
from typing import NamedTuple

_library_packages = {"abstract_api"}


class SourceLine(NamedTuple):
    """A file and a line in it."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def hide_frames(package: str) -> None:
    """Treat the top-level `package` as part of the library when naming the user's line."""
    _library_packages.add(package)


hide_frames("numpy")


def user_line() -> SourceLine:
    """The innermost line on the stack that is not the library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _library_packages:
            return SourceLine(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return SourceLine("<unknown>", 0)
