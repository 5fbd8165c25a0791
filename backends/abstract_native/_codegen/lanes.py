"""Moving a vector between registers and memory, wherever its lanes lie there.

No access reaches below the first element that is asked for, or beyond the last.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from abstract_api.backend import DType, dtypes as dt
from abstract_native._codegen.builder import Reg, mangled
from abstract_native._codegen.elements import kind_of

MOST_SPREAD = 4
"""Lanes that are this close on average are read in one piece, with what lies between them."""


def stored_kind(dtype: DType) -> str:
    """The type of an element in memory."""
    return "i8" if dtype is dt.bool else kind_of(dtype)


def from_stored(x: Reg, dtype: DType) -> Reg:
    return x.differs(0) if dtype is dt.bool else x


def to_stored(x: Reg) -> Reg:
    return x.cast("zext", "i8") if x.kind == "i1" else x


def load(pointer: Reg, offsets: Sequence[int], dtype: DType) -> Reg:
    """The elements at these offsets from `pointer`."""
    size, low = dtype.numpy.itemsize, min(offsets)
    span, distinct = max(offsets) - low + 1, list(dict.fromkeys(offsets))
    if span > MOST_SPREAD * len(distinct):
        x = gather([pointer.at(i * size) for i in distinct], dtype)
        return x.shuffle([distinct.index(i) for i in offsets])
    x = pointer.at(low * size).load(stored_kind(dtype), span)
    return from_stored(x.shuffle([i - low for i in offsets]), dtype)


def gather(pointers: Sequence[Reg], dtype: DType) -> Reg:
    """A vector with a lane from each pointer."""
    x = Reg(pointers[0].fn, stored_kind(dtype), len(pointers), "poison")
    for i, pointer in enumerate(pointers):
        x = x.with_lane(i, pointer.load(x.kind))
    return from_stored(x, dtype)


def store(pointer: Reg, offsets: Sequence[int], x: Reg, dtype: DType) -> None:
    """Write the lanes of `x` at these offsets, a run of neighbours at a time."""
    x, runs = to_stored(x), list[list[int]]()
    for lane in sorted(range(x.lanes), key=offsets.__getitem__):
        if runs and offsets[runs[-1][-1]] + 1 == offsets[lane]:
            runs[-1].append(lane)
        else:
            runs.append([lane])
    for run in runs:
        pointer.at(offsets[run[0]] * dtype.numpy.itemsize).store(x.shuffle(run))


class Lanes(NamedTuple):
    """The places of `width` lanes that lie `stride` elements apart."""

    stored: DType
    width: int
    stride: int = 1
    step: Reg | None = None
    """If given, the stride in bytes, which the code then does not depend on."""
    mask: Reg | None = None
    """If given, the lanes that exist."""

    @property
    def offsets(self) -> list[int]:
        return [i * self.stride for i in range(self.width)]

    def load(self, pointer: Reg) -> Reg:
        if self.mask and self.stride:
            zeros = pointer.fn.literal(0, stored_kind(self.stored), self.width)
            x = self._masked(pointer, "load", "gather", zeros)
            return from_stored(x, self.stored)
        if self.step:
            return gather([pointer.at(self.step * i) for i in range(self.width)], self.stored)
        return load(pointer, self.offsets, self.stored)

    def store(self, pointer: Reg, x: Reg) -> None:
        if self.mask:
            self._masked(pointer, "store", "scatter", to_stored(x))
        elif self.step:
            x = to_stored(x)
            for i in range(self.width):
                pointer.at(self.step * i).store(x.lane(i))
        else:
            store(pointer, self.offsets, x, self.stored)

    def _masked(self, pointer: Reg, near: str, far: str, x: Reg) -> Reg:
        """Call LLVM's masked intrinsic: `near` for adjacent lanes, and otherwise `far`."""
        assert self.mask is not None
        fn, name = pointer.fn, f"llvm.masked.{near}.{mangled(x)}.p0"
        if self.stride != 1:
            step = self.step or fn.index(self.stride * self.stored.numpy.itemsize)
            distances = fn.indices(range(self.width)) * step.splat(self.width)
            pointer = fn.emit("ptr", self.width, f"getelementptr i8, {pointer}, {distances}")
            name = f"llvm.masked.{far}.{mangled(x)}.v{self.width}p0"
        if near == "store":
            return fn.call(name, [x, pointer, self.mask])
        return fn.call(name, [pointer, self.mask, x], x.kind, self.width)


def clamped_offset(indices: Sequence[Reg], axes: Sequence[tuple[Reg | int, Reg | int]]) -> Reg:
    """The offset of these indices, in elements. Each is clamped to its axis."""
    total = None
    for index, (size, stride) in zip(indices, axes, strict=True):
        from_start = (index < 0).select(index + size, index)
        term = from_start.intrinsic("umin", index.like(size) - 1) * stride
        total = term if total is None else total + term
    assert total is not None
    return total
