"""The op that holds tokens and labels to their range. Unlike indices, they are never negative."""

from __future__ import annotations

from abstract_api._array import namespace as xp
from abstract_api._array.define.op import check_dtype, define
from abstract_api._array.index.gathering import GATHER
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import SIZE
from abstract_api._core.dims import Size
from abstract_api._core.op_record import Effect


def _checked_index(index: Tensor, *, size: Size) -> Tensor:
    # Indexing checks its range in a graph too, but would count a negative index from the end.
    return GATHER(xp.arange(size, device=index.device), xp.where(index < 0, index - size, index))


CHECKED_INDEX = define(
    "checked_index",
    "index",
    attrs={"size": SIZE},
    dtype=lambda index, size: ([check_dtype(index, frozenset([dt.int64]))], index),
    shape=lambda index, size: index.shape,
    effect=Effect.MAY_RAISE,
    batch=lambda lanes: lanes.again(*lanes.inputs),
    decomposition=_checked_index,
)
"""A copy of `index`. An element that is negative, or `size` or more, raises."""
