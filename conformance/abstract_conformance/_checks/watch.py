"""What a running check tells its supervisor, so that a crash can be traced to a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

CONVERSIONS = "from_numpy and to_numpy"


class Suspect(NamedTuple):
    """A kernel, or `CONVERSIONS`, on one dtype. Without a dtype, it is on any."""

    op: str
    dtype: str | None


class Clue(NamedTuple):
    """What a check is about to do, in case that is the last that it does."""

    program: str = ""
    """A program that reproduces it."""
    suspect: Suspect | None = None
    where: str = ""


class Watch:
    """The state of this process's current check."""

    def __init__(self) -> None:
        self.tell: Callable[[Clue], None] | None = None
        """Set while a check that ended a process is run again, to find out where."""
        self.deadly: frozenset[Suspect] = frozenset()
        """The kernels that have crashed or hung so often that they are not run again."""
        self.worst_ulps: float | None = None
        """The largest error that the check has seen in a float."""
        self.program = ""
        """A program that reproduces the current sample."""

    def entering(self, suspect: Suspect | None, where: str = "") -> None:
        """Say that the backend's code for `suspect` is next. None says that it has returned."""
        if self.tell:
            self.tell(Clue(self.program, suspect, where))

    def is_deadly(self, suspect: Suspect) -> bool:
        return suspect in self.deadly or Suspect(suspect.op, None) in self.deadly


WATCH = Watch()
