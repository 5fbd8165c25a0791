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
"""How far each index was moved, and the size: negated if the indices do not count from the end."""
_own: ContextVar[tuple[DeferredIndexErrors, list[_Check]] | None] = ContextVar(
    "abstract_api.index_checks", default=None
)


class DeferredIndexErrors:
    """Moves indices into range, and remembers the first that had to move.

    `xp` is the backend's array library, with `any`, `argmax`, `clip`, `concat`, `take` and `where`
    as NumPy has them. Checks are merged only now and then, to save launches.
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
        safe = self._xp.clip(index, -size if from_end else 0, size - 1)
        check = index - safe, size if from_end else -size
        self._add(check if count <= _LARGEST_PENDING else self._first([check]))
        return safe

    def add(self, outcome: Any) -> None:
        """Remember what `take` gave, as when a recorded program has been run again."""
        self._add((outcome[:1], outcome[1:]))

    def take(self) -> Any:
        """An array for `check` that sums up the checks since the last call. None if none."""
        taken = self._taken()
        return self._xp.concat(list(self._first(taken))) if taken else None

    @staticmethod
    def check(outcome: Any) -> None:
        """Wait for what `take` gave, and raise the usual error if an index was out of range."""
        moved, size = (0, 0) if outcome is None else outcome.tolist()
        if moved:
            edge = abs(size) - 1 if moved > 0 else min(-size, 0)
            raise out_of_range((moved + edge + 2**63) % 2**64 - 2**63, abs(size))

    def check_now(self) -> None:
        """`check(take())`, in fewer launches if all is well."""
        xp, taken = self._xp, self._taken()
        if taken and xp.any(xp.concat([moved.reshape(-1) for moved, _ in taken])):
            self.check(xp.concat(list(self._first(taken))))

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

    def _taken(self) -> list[_Check]:
        taken, pending = [], self._pending
        with contextlib.suppress(IndexError):  # Other threads may add and take meanwhile.
            while True:
                taken.append(pending.pop())
        return taken[::-1]

    def _first(self, checks: list[_Check]) -> _Check:
        xp = self._xp
        # Clipping to a size is how to repeat it beside `moved`, on whatever device that is.
        pairs = [(moved, xp.clip(moved, n, n) if type(n) is int else n) for moved, n in checks]
        moved, sizes = (xp.concat([x.reshape(-1) for x in xs]) for xs in zip(*pairs, strict=True))
        position = xp.argmax(xp.where(moved != 0, 1, 0)).reshape(1)
        return xp.take(moved, position), xp.take(sizes, position)
