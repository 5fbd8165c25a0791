"""The ops behind indexing by tensors.

Each takes `k` int64 index tensors, which broadcast together and select along the first `k` axes of
`x`, as `x[i, j]` does in NumPy. A negative index counts from the end; one out of range raises.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.define.inference import check_dtype
from abstract_api._array.define.op import Op, define
from abstract_api._array.define.rules import Lanes, linear, per_input
from abstract_api._array.index.slicing import index_for, out_of_range
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import SIZE, STRING
from abstract_api._core.dims import Size
from abstract_api._core.dtypes import DType, DTypes
from abstract_api._core.host import HostArray
from abstract_api._core.op_record import Effect
from abstract_api._core.promotion import promote
from abstract_api._core.shapes import Shape, broadcast, element_count, format_shape, unify
from abstract_api._core.specs import TensorSpec
from abstract_api.errors import DTypeError, IndexingError, ShapeError


def check_indices(
    shape: Sequence[int], indices: Sequence[HostArray], *, from_end: bool = True
) -> None:
    """Raise the error that every backend gives, if one of these indices is beyond its axis.

    Without `from_end`, every negative index is.
    """
    for size, index in zip(shape, indices, strict=False):
        flat = np.ravel(index)
        wrong = flat[(flat < -size * from_end) | (flat >= size)]
        if wrong.size:
            raise out_of_range(wrong[0], size) from None


def _index_dtypes(dtypes: Sequence[DType]) -> list[DType]:
    for dtype in dtypes:
        if dtype not in dt.INTEGRAL or dtype is dt.uint64:
            raise DTypeError(f"indices must be integers that fit int64, not {dtype}")
    return [dt.int64] * len(dtypes)


def selection_shape(x: TensorSpec, *indices: TensorSpec) -> Shape:
    """The shape of what these indices select."""
    if len(indices) > len(x.shape):
        raise IndexingError(f"{len(indices)} indices are too many for a {x}")
    try:
        return (*broadcast(*(index.shape for index in indices)), *x.shape[len(indices) :])
    except ShapeError as error:
        raise IndexingError(f"the indices do not fit together: {error}") from None


def _lane_indices(lanes: Lanes, first: int) -> list[Tensor]:
    """The lanes' numbers and then the inputs from `first` on, as indices that fit together."""
    ndim = max(len(spec.shape) for spec in lanes.signature.inputs[first:])
    numbers = xp.arange(lanes.size, device=lanes.inputs[0].device)[(..., *[None] * ndim)]
    return [numbers, *(lanes.padded(i, ndim) for i in range(first, len(lanes.inputs)))]


def _gather_batch(lanes: Lanes) -> Tensor:
    x, indices = lanes.inputs[0], _lane_indices(lanes, 1)
    return GATHER(x, *(indices if lanes.batched[0] else indices[1:]))


GATHER: Op = define(
    "gather",
    "x index *indices",
    dtype=lambda x, *indices: ([x, *_index_dtypes(indices)], x),
    shape=selection_shape,
    effect=Effect.MAY_RAISE,
    vjp=per_input(lambda g, y, x, *indices: SCATTER_ADD(xp.zeros_like(x), g, *indices)),
    jvp=linear,
    batch=_gather_batch,
)


def _scatter_shape(x: TensorSpec, updates: TensorSpec, *indices: TensorSpec) -> Shape:
    selected = selection_shape(x, *indices)
    if len(selected) != len(updates.shape) or None in map(unify, selected, updates.shape):
        raise ShapeError(f"the indices select {format_shape(selected)}, but updates are {updates}")
    return tuple(x.shape)


def _scatter(name: str, accepted: DTypes, *rules: Callable[..., Tensor], jvp: Any = linear) -> Op:
    def dtype(x: DType, updates: DType, *indices: DType) -> tuple[Sequence[DType], DType]:
        common = promote(x, updates)
        if common not in accepted:
            raise DTypeError(f"does not take {common} tensors")
        return [common, common, *_index_dtypes(indices)], common

    return define(
        name,
        "x updates index *indices",
        dtype=dtype,
        shape=_scatter_shape,
        updates=lambda count: [0],
        effect=Effect.MAY_RAISE,
        vjp=per_input(*rules),
        jvp=jvp,
        batch=lambda lanes: lanes.again(lanes.spread(0), lanes.spread(1), *_lane_indices(lanes, 2)),
    )


def _to_last_writers(g: Tensor, y: Tensor, x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
    trailing = x.ndim - len(indices)
    shape = updates.shape[: updates.ndim - trailing]
    order = xp.reshape(xp.arange(element_count(shape), device=x.device), shape)
    slots = xp.zeros(x.shape[: len(indices)], dtype=dt.int64, device=x.device)
    won = GATHER(SCATTER(slots, order, *indices), *indices) == order
    return xp.where(won[(..., *[None] * trailing)], GATHER(g, *indices), 0)


SCATTER: Op = _scatter(
    "scatter",
    dt.ALL_DTYPES,
    lambda g, y, x, updates, *indices: SCATTER(g, xp.zeros_like(updates), *indices),
    _to_last_writers,
)

SCATTER_ADD: Op = _scatter(
    "scatter_add",
    dt.NUMERIC,
    lambda g, y, x, updates, *indices: g,
    lambda g, y, x, updates, *indices: GATHER(g, *indices),
)


def _shares(g: Tensor, y: Tensor, x: Tensor, updates: Tensor, *indices: Tensor) -> list[Tensor]:
    """The cotangents of `x` and `updates`: those that equal the maximum share it evenly."""
    in_x, in_updates = x == y, updates == GATHER(y, *indices)
    ties = SCATTER_ADD(xp.astype(in_x, dt.int64), in_updates, *indices)
    share = g / ties
    return [xp.where(in_x, share, 0), xp.where(in_updates, GATHER(share, *indices), 0)]


SCATTER_MAX = _scatter(
    "scatter_max",
    dt.REAL,
    lambda *args: _shares(*args)[0],
    lambda *args: _shares(*args)[1],
    jvp=None,
)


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
"""A copy of `index`, for tokens and labels. One that is negative, or `size` or more, raises."""


def _require(holds: Tensor, *, message: str) -> Tensor:
    return CHECKED_INDEX(xp.astype(~xp.all(holds), dt.int64) * index_for(message), size=1)


# An op of its own, so that a graph takes the message along to a file or to another machine.
REQUIRE = define(
    "require",
    "holds",
    attrs={"message": STRING},
    dtype=lambda holds, message: ([check_dtype(holds, dt.BOOLEAN)], dt.int64),
    shape=lambda holds, message: (),
    effect=Effect.MAY_RAISE,
    batch=lambda lanes: xp.broadcast_to(lanes.again(*lanes.inputs), (lanes.size,)),
    decomposition=_require,
    needs_no_kernel=True,
)


def zero_if(holds: Tensor, message: str) -> Tensor:
    """An int64 zero if all of `holds` is true, and otherwise an `IndexingError` with `message`."""
    return REQUIRE(holds, message=message)
