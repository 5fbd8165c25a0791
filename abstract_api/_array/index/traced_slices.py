"""Slices of a fixed length whose start is traced, as in `x[i : i + 4]`. They become gathers."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.index import masks
from abstract_api._array.index.offsets import distance
from abstract_api._array.index.slicing import Key, index_for
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import bounds
from abstract_api._support.call_site import user_line
from abstract_api.errors import TracingError

_WRAPS = index_for("the traced bounds of a slice differ in sign, or overflow their dtype")


@dataclass(frozen=True)
class TracedSlice:
    """The entry of a key that stands for such a slice."""

    positions: Tensor


def as_traced_slice(entry: Any) -> Any:
    """A `TracedSlice` for a slice whose start cannot be read. Any other entry is kept."""
    if type(entry) is not slice or not isinstance(start := entry.start, Tensor):
        return entry
    if start.dtype not in dt.INTEGRAL or start.ndim or _can_be_read(start):
        return entry
    span = distance(start, entry.stop)
    step = 1 if entry.step is None else operator.index(entry.step)
    if span is None or bounds(span * step)[1] <= 0:
        raise TracingError(
            f"{user_line()}: a slice that starts at {start.handle.describe()} needs a fixed length "
            "above 0. Compute the start once, as i, and write x[i : i + 4]. For a length that "
            "varies, mask with ab.where."
        )
    start, stop = xp.astype(start, dt.int64), xp.astype(entry.stop, dt.int64)
    positions = start + xp.arange(0, span, step, device=start.device)
    # Python counts a negative bound from the end, so x[-2:2] is not four elements in a row.
    is_a_run = ((start < 0) == (stop < 0)) & (stop - start == span)
    return TracedSlice(xp.where(is_a_run, positions, _WRAPS))


def _can_be_read(x: Tensor) -> bool:
    try:
        x.handle.value("a slice")
    except TracingError:
        return False
    return True


def first_traced_slice(x: Tensor, entries: Key) -> tuple[Key, Key] | None:
    """Two keys that together select `x[entries]`. The first applies just one traced slice."""
    if TracedSlice not in map(type, entries):
        return None
    at = list(map(type, entries)).index(TracedSlice)
    first = *[slice(None)] * masks.locate(x, entries)[at][2], entries[at].positions
    return first, (*entries[:at], slice(None), *entries[at + 1 :])
