"""Moving a vector between registers and memory, wherever its lanes lie there.

No access reaches below the first element that is asked for, or beyond the last.
"""

from __future__ import annotations

from collections.abc import Sequence

from abstract_api.backend import DType, dtypes as dt
from abstract_native._codegen.builder import Reg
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
    kind, size, low = stored_kind(dtype), dtype.numpy.itemsize, min(offsets)
    span, distinct = max(offsets) - low + 1, list(dict.fromkeys(offsets))
    if span <= MOST_SPREAD * len(distinct):
        x = pointer.at(low * size).load(kind, span).shuffle([i - low for i in offsets])
    else:
        x = gather([pointer.at(i * size) for i in distinct], kind)
        x = x.shuffle([distinct.index(i) for i in offsets])
    return from_stored(x, dtype)


def gather(pointers: Sequence[Reg], kind: str) -> Reg:
    """A vector with a lane from each pointer."""
    x = Reg(pointers[0].fn, kind, len(pointers), "poison")
    for i, pointer in enumerate(pointers):
        x = x.with_lane(i, pointer.load(kind))
    return x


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
