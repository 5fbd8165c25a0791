"""Buffers, and strided views of them. Reshaping, slicing and broadcasting only make new views."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from abstract_api.backend import DType, HostArray, dtypes as dt

Shape = tuple[int, ...]
FEW = 16
"""An array of at most this many elements lives in a vector register."""


@dataclass(eq=False, slots=True)
class Buffer:
    """A run of elements. Planning gives it memory, or another buffer's, or none."""

    dtype: DType
    size: int
    literal: bytes | None = None
    """If given, every element is this, and there is no memory."""
    is_iota: bool = False
    """If so, each element is its own position, and there is no memory."""
    is_external: bool = False
    """Whether its memory is given: an argument of the call, or a row of a scan's array."""
    shares: Buffer | None = None
    """The buffer whose memory it takes over."""
    offset: int = 0
    """Its place in the arena of its block, in bytes."""

    @property
    def root(self) -> Buffer:
        """The buffer that has its memory."""
        return self if self.shares is None else self.shares.root

    @property
    def has_memory(self) -> bool:
        return self.literal is None and not self.is_iota

    @property
    def in_register(self) -> bool:
        return 0 < self.size <= FEW and self.has_memory and not self.is_external

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.numpy.itemsize


class View(NamedTuple):
    """An array in a buffer. Strides and the offset count elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int
    dtype: DType
    """What is read. It may be wider than the buffer's, and then reading converts."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def pattern(self) -> tuple[int, tuple[tuple[int, int], ...]]:
        """The same for two views that visit the same elements in the same order."""
        return self.offset, merged(self.shape, self.strides)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of a buffer with memory, in order and as it is stored."""
        buffer, size = self.buffer, self.size
        in_order = self.pattern == (0, ((size, 1),) * (size != 1))
        return in_order and size == buffer.size and self.dtype is buffer.dtype and buffer.has_memory

    def permuted(self, axes: Sequence[int]) -> View:
        """With these axes only, in this order."""
        shape, strides = [self.shape[i] for i in axes], [self.strides[i] for i in axes]
        return View(self.buffer, tuple(shape), tuple(strides), self.offset, self.dtype)

    def broadcast(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        own = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        strides = (0,) * (len(shape) - len(own)) + tuple(own)
        return View(self.buffer, shape, strides, self.offset, self.dtype)

    def sliced(self, key: Sequence[Any]) -> View:
        """`key` has an int or a slice for each leading axis, and None for a new one."""
        offset, kept, axes = self.offset, [], iter(zip(self.shape, self.strides, strict=True))
        for entry in key:
            size, stride = (1, 0) if entry is None else next(axes)
            taken = range(size)[slice(None) if entry is None else entry]
            if isinstance(taken, range):
                kept.append((len(taken), stride * taken.step if len(taken) > 1 else 0))
            offset += stride * (taken if isinstance(taken, int) else taken[0] if taken else 0)
        kept += axes
        return View(
            self.buffer, tuple(n for n, _ in kept), tuple(s for _, s in kept), offset, self.dtype
        )

    def reshaped(self, shape: Shape) -> View | None:
        """None if no strides would do."""
        runs, strides = list(merged(self.shape, self.strides)), []
        size, stride = 1, 0
        for n in reversed(shape):
            if size == 1 and n != 1 and runs:
                size, stride = runs.pop()
            if self.size and size % n:
                return None
            strides.append(stride)
            size, stride = size // (n or 1), stride * n
        return View(self.buffer, shape, tuple(reversed(strides)), self.offset, self.dtype)

    def offsets(self) -> list[int]:
        """The position in the buffer of each element."""
        found = [self.offset]
        for size, stride in zip(self.shape, self.strides, strict=True):
            found = [start + i * stride for start in found for i in range(size)]
        return found

    def axes_by_stride(self) -> list[int]:
        """From the outermost in memory to the innermost."""
        return sorted(range(len(self.shape)), key=lambda i: -abs(self.strides[i] or math.inf))


def merged(shape: Shape, strides: Shape) -> tuple[tuple[int, int], ...]:
    """The (size, stride) pairs of the fewest loops that visit the same elements."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size != 1:
            if runs and runs[-1][1] == size * stride:
                size *= runs.pop()[0]
            runs.append((size, stride))
    return tuple(runs)


def dense(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> View:
    """All of `buffer`. `order` has the axes from the outermost in memory to the innermost."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], stride = stride, stride * shape[axis]
    return View(buffer, shape, tuple(strides), 0, buffer.dtype)


def new(shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> View:
    return dense(Buffer(dtype, math.prod(shape)), shape, order)


def filled(number: Any, dtype: DType, shape: Shape = ()) -> View:
    """An array that is `number` everywhere, and takes no memory."""
    element: HostArray = np.asarray(number, dtype.numpy)
    return View(Buffer(dtype, 1, element.tobytes()), shape, (0,) * len(shape), 0, dtype)


def iota(shape: Shape) -> View:
    """0, 1, 2 and so on in C order, which take no memory."""
    return dense(Buffer(dt.int64, math.prod(shape), is_iota=True), shape)


def best_order(shape: Shape) -> list[int]:
    """The order in memory for an array that has no other to follow, for `new`."""
    axes = list(range(len(shape)))
    # Vectors along a last axis of 2 or 3, such as that of points in space, would be half empty.
    if len(shape) > 1 and 1 < shape[-1] <= 4 and shape[-2] >= 16:
        return [axes[-1], *axes[:-1]]
    return axes
