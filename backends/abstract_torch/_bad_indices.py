"""Indices that were out of range on a GPU, where to look at once would stall the device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

_MAX_MASKS = 64
_MAX_BYTES_A_MASK = 1 << 20
_own: ContextVar[list[Tensor]] = ContextVar("own_masks")


class BadIndices:
    """Masks that are true where one was. They are merged only now and then, to save launches."""

    def __init__(self) -> None:
        self._masks: list[Tensor] = []

    def add(self, mask: Tensor) -> None:
        """Keep the outcome of a check."""
        masks = _own.get(self._masks)
        masks.append(mask if mask.numel() <= _MAX_BYTES_A_MASK else mask.any())
        if len(masks) > _MAX_MASKS and (merged := self.take()) is not None:
            masks.append(merged)

    def take(self) -> Tensor | None:
        """Whether any index has been bad since the last call. None if none was checked."""
        masks, taken = _own.get(self._masks), []
        with contextlib.suppress(IndexError):  # Other threads may add and take meanwhile.
            while True:
                taken.append(masks.pop().reshape(-1))
        return torch.cat(taken).any() if taken else None

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Give this thread masks of its own for a while, which no other thread sees."""
        before = _own.set([])
        try:
            yield
        finally:
            _own.reset(before)
