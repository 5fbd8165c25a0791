"""`Consuming`: a kernel to which a caller can give its inputs away."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Consuming:
    """Called on native arrays, it gives a tuple of them, and leaves its inputs as they are.

    `consume(arrays)` takes a list instead, which it may change. It may then write to any array that
    nothing else refers to or shares memory with. After an error, compiled code has left whole
    those that are still in the list.
    """

    __slots__ = ("consume",)

    def __init__(self, consume: Callable[[list[Any]], tuple[Any, ...]]) -> None:
        self.consume = consume

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        return self.consume(list(arrays))
