"""Boolean masks, and the sizes that depend on them.

Such a size is read on the host, and then the ops that run have fixed shapes. So every backend has
these functions, and no graph does.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import sizes_agree
from abstract_api._array.define.inference import check_dtype
from abstract_api._array.define.op import define
from abstract_api._array.index.slicing import Key, is_full
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import INT
from abstract_api._core.dims import same, smaller
from abstract_api._core.host import SEQUENCE_TYPES, HostArray, host_array, leaf_types
from abstract_api._core.shapes import Shape, format_shape
from abstract_api._core.specs import TensorSpec
from abstract_api._support.call_site import user_line
from abstract_api.errors import IndexingError, ShapeError, TracingError


@contextmanager
def data_dependent(what: str, remedy: str) -> Iterator[None]:
    """Explain a failure to read a traced value inside the block."""
    try:
        yield
    except TracingError as error:
        raise TracingError(
            f"{user_line()}: {what} has a shape that depends on the data, so it cannot be traced "
            f"or batched. {remedy}, or do this outside the transform."
        ) from error


def _positions_shape(mask: TensorSpec, *, count: int) -> Shape:
    if len(mask.shape) != 1:
        raise ShapeError(f"takes a vector, not {mask}")
    return (smaller(count, mask.shape[0]),)


# The positions of the true elements and then of the false ones, up to `count` in all.
TRUE_FIRST = define(
    "true_first",
    "mask",
    attrs={"count": INT},
    dtype=lambda mask, count: ([check_dtype(mask, dt.BOOLEAN)], dt.int64),
    shape=_positions_shape,
    decomposition=lambda mask, count: xp.argsort(~mask)[:count],
)


def _flat_positions(mask: Tensor) -> Tensor:
    return TRUE_FIRST(xp.reshape(mask, -1), count=int(xp.sum(mask)))


def true_positions(mask: Tensor, what: str, remedy: str) -> tuple[Tensor, ...]:
    """The coordinates of the true elements, in row-major order. The texts are for errors."""
    with data_dependent(what, remedy):
        flat = mask.device.map_parts(_flat_positions, mask)
    coordinates = []
    for size in mask.shape[:0:-1]:
        coordinates.append(flat % size)
        flat = flat // size
    return (flat, *coordinates[::-1])


def _as_mask(entry: Any) -> Tensor | HostArray | None:
    if isinstance(entry, Tensor):
        return entry if entry.dtype is dt.bool else None
    if isinstance(entry, (np.ndarray, np.bool_, bool, *SEQUENCE_TYPES)):
        types = leaf_types(entry)
        if types and all(t is bool or (isinstance(t, np.dtype) and t.kind == "b") for t in types):
            return host_array(entry)
    return None


def locate(x: Tensor, entries: Key) -> list[tuple[Any, Any, int]]:
    """Each entry, its mask or None, and the first axis that it covers. Masks are checked to fit."""
    masks = list(map(_as_mask, entries))
    spans = [
        mask.ndim if mask is not None else int(entry is not None and entry is not Ellipsis)
        for entry, mask in zip(entries, masks, strict=True)
    ]
    if sum(spans) > x.ndim:
        raise IndexingError(f"{sum(spans)} indices are too many for a {x.spec}")
    located, axis = [], 0
    for entry, mask, span in zip(entries, masks, spans, strict=True):
        if mask is not None:
            # As in NumPy, an empty mask fits any axis.
            covered = [
                m if same(m, 0) else n for m, n in zip(mask.shape, x.shape[axis:], strict=False)
            ]
            if not sizes_agree(x, mask.shape, covered):
                shape = format_shape(mask.shape)
                raise IndexingError(f"a mask of shape {shape} does not fit {x.spec} at axis {axis}")
        located.append((entry, mask, axis))
        axis += x.ndim - sum(spans) if entry is Ellipsis else span
    return located


def as_indices(x: Tensor, entries: Key) -> tuple[Tensor, Key]:
    """The same selection with index arrays for masks. `x` gets a new axis for each 0-d mask."""
    key: list[Any] = []
    added = 0
    for entry, mask, axis in locate(x, entries):
        if mask is None:
            key.append(entry)
            continue
        axis += added
        if not mask.ndim:
            x, mask, added = xp.expand_dims(x, axis), mask[None], added + 1
        if isinstance(mask, Tensor):
            key += true_positions(mask, "indexing by a mask", "Use ab.where(mask, x, fill)")
        else:
            key += np.nonzero(mask)
    return x, tuple(key)


def aligned(x: Tensor, entries: Key, value: Tensor) -> Tensor | None:
    """The mask, shaped to broadcast against `x`, if an update can be made with `where`.

    It can if the key is one mask among full slices, and `value` is the same for all it selects.
    """
    located = [
        (mask, axis)
        for entry, mask, axis in locate(x, entries)
        if entry is not Ellipsis and not is_full(entry)
    ]
    if len(located) != 1 or located[0][0] is None or sum(e is Ellipsis for e in entries) > 1:
        return None
    mask, axis = located[0]
    trailing = x.ndim - axis - mask.ndim
    sizes = zip(mask.shape, x.shape[axis:], strict=False)
    if value.ndim > trailing or any(same(m, 0) and not same(n, 0) for m, n in sizes):
        return None
    mask = mask if isinstance(mask, Tensor) else xp.asarray(mask, device=x.device)
    return mask[(..., *[None] * trailing)]
