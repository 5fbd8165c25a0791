"""Giving arrays away to compiled code, which may then write to them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any


class Consuming:
    """Compiled code. A call takes native arrays, gives a tuple of them, and writes to no input.

    `consume(arrays)` takes a list instead, which it may change. It may then write to any array that
    nothing else refers to or shares memory with.
    """

    __slots__ = ("consume",)

    def __init__(self, consume: Callable[[list[Any]], tuple[Any, ...]]) -> None:
        self.consume = consume

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        return self.consume(list(arrays))


class Loan(list[Any]):
    """The list for `consume` in a call that donates. The caller keeps its tensors until `commit`.

    Compiled code commits once the rest of it can neither fail nor loop.
    """

    __slots__ = ()

    def commit(self) -> None:
        """Make the donated tensors let go of their arrays."""
        raise NotImplementedError

    def give_back(self) -> None:
        """Undo `commit`. The list must still have the arrays, with their old values."""
        raise NotImplementedError

    def handles(self) -> dict[int, Any]:
        """The handles that hold donated arrays for now, by the arrays' ids. It may be changed."""
        raise NotImplementedError


class _Running(threading.local):
    loan: Loan | None = None
    """The running call's loan, for the bodies of its loops and branches to find."""


running = _Running()
