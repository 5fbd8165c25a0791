"""Indices out of range, where looking at them would stall a device or stop a trace."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from abstract_api._array.index.slicing import out_of_range
from abstract_api.errors import IndexingError

_MOST_PENDING = 64
_LARGEST_PENDING = 1 << 17
_Check = tuple[Any, Any]
"""How far each index was moved, and where to."""
_own: ContextVar[tuple[DeferredIndexErrors, list[_Check]] | None] = ContextVar(
    "abstract_api.index_checks", default=None
)


class DeferredIndexErrors:
    """Moves indices into range, and remembers the first that had to move.

    `xp` is the backend's array library, with `clip`, `where`, `argmax`, `take` and `concat` as
    NumPy has them. Checks are merged only now and then, to save launches.
    """

    def __init__(self, xp: Any) -> None:
        self._xp = xp
        self._shared: list[_Check] = []

    @property
    def _pending(self) -> list[_Check]:
        own = _own.get()
        return own[1] if own and own[0] is self else self._shared

    def in_range(self, index: Any, size: int, *, from_end: bool = True) -> Any:
        """`index`, safe for an axis of this size. Without `from_end`, a negative one is wrong."""
        count = math.prod(index.shape)
        if not count:
            return index
        if not size:
            raise IndexingError("every index is out of range for an axis of size 0")
        # A wrong one ends at -size or at size - 1, and so tells the size.
        safe = self._xp.clip(index, -size if from_end else -1, size - 1)
        safe = safe if from_end else safe % size
        check = index - safe, safe
        self._add(check if count <= _LARGEST_PENDING else self._first([check]))
        return safe

    def add(self, outcome: Any) -> None:
        """Remember what `take` gave, as when a recorded program has been run again."""
        self._add((outcome[:1], outcome[1:]))

    def take(self) -> Any:
        """An array for `check` that sums up the checks since the last call. None if none."""
        taken, pending = [], self._pending
        with contextlib.suppress(IndexError):  # Other threads may add and take meanwhile.
            while True:
                taken.append(pending.pop())
        return self._xp.concat(list(self._first(taken[::-1]))) if taken else None

    @staticmethod
    def check(outcome: Any) -> None:
        """Wait for what `take` gave, and raise the usual error if an index was out of range."""
        moved, safe = (0, 0) if outcome is None else outcome.tolist()
        if moved:
            index = (moved + safe + 2**63) % 2**64 - 2**63
            raise out_of_range(index, -safe if safe < 0 else safe + 1)

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Give this thread checks of its own for a while, as for a trace or a capture."""
        before = _own.set((self, []))
        try:
            yield
        finally:
            _own.reset(before)

    def _add(self, check: _Check) -> None:
        self._pending.append(check)
        if len(self._pending) > _MOST_PENDING and (outcome := self.take()) is not None:
            self.add(outcome)

    def _first(self, checks: list[_Check]) -> _Check:
        xp = self._xp
        moved, safe = (xp.concat([x.reshape(-1) for x in xs]) for xs in zip(*checks, strict=True))
        position = xp.argmax(xp.where(moved != 0, 1, 0)).reshape(1)
        return xp.take(moved, position), xp.take(safe, position)
