"""`batches`: one pass over data that is in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from abstract_api import random, tree
from abstract_api._array.define.arguments import checked_count
from abstract_api._array.define.op import fresh
from abstract_api._array.tensor import Tensor
from abstract_api._core.host import HostArray, is_array, is_masked
from abstract_api.errors import ArgumentError, ShapeError

_T = TypeVar("_T")


class Batches(Sequence[_T]):
    """The batches of one pass. Each is cut when it is asked for, so a run can resume at any."""

    def __init__(self, data: _T, starts: range, order: HostArray | None) -> None:
        self._data, self._starts, self._order = data, starts, order

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return (
                [self[i] for i in range(len(self))[index]]
                if index.step
                else Batches(self._data, self._starts[index], self._order)
            )
        part = slice(self._starts[index], self._starts[index] + self._starts.step)
        rows = part if self._order is None else self._order[part]
        return tree.map(lambda x: _detached(x[rows], copy=True), self._data)


def _detached(x: Any, copy: bool | None = None) -> Any:
    """A new name for a tensor, or else a NumPy array, which keeps any mask."""
    return fresh(x) if isinstance(x, Tensor) else np.array(x, copy=copy, subok=is_masked(x))


def batches(
    data: _T, size: int, *, key: Tensor | None = None, drop_last: bool = False
) -> Sequence[_T]:
    """The rows of a tree of arrays, `size` at a time, and with a `key` in a random order.

    Tensors stay tensors, and other arrays, even of text, come as NumPy's. The last batch may be
    smaller, unless `drop_last`. For a new order in each epoch, pass `fold_in(key, epoch)`.
    """
    if (size := int(checked_count("batches", "size", size))) == 0:
        raise ArgumentError("batches: `size` must be at least 1")
    if not all(map(is_array, tree.leaves(data))):
        raise ArgumentError(
            f"batches: takes a tree of arrays, not {data!r:.80}. Make each list an array."
        )
    data = tree.map(_detached, data)
    shapes = [x.shape for x in tree.leaves(data)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ShapeError(f"batches: the arrays need a first axis of one length, but are {shapes}")
    count = shapes[0][0]
    order = None if key is None else np.asarray(random.permutation(key, count))
    return Batches(data, range(0, count - count % size if drop_last else count, size), order)
