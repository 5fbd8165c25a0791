"""NumPy's indexing, written with the slicing and gathering ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import assignable
from abstract_api._array.creation import IOTA
from abstract_api._array.define.arguments import checked_axis
from abstract_api._array.define.op import apply1, as_tensors, device_of, fresh, wrap
from abstract_api._array.index import masks
from abstract_api._array.index.combining import scatter_min, scatter_multiply
from abstract_api._array.index.gathering import GATHER, SCATTER, SCATTER_ADD, SCATTER_MAX
from abstract_api._array.index.slicing import (
    KEY,
    SLICE,
    UPDATE_SLICE,
    Key,
    expand_ellipsis,
    is_full,
    plain_key_attrs,
)
from abstract_api._array.index.traced_slices import TracedSlice, as_traced_slice, first_traced_slice
from abstract_api._array.shape.manipulation import along, inverse_permutation
from abstract_api._array.tensor import Operand, Tensor, as_view_of
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import same, symbols
from abstract_api._core.interfaces import AbstractContext
from abstract_api._core.op_record import NO_ATTRS
from abstract_api._core.shapes import Shape, element_count
from abstract_api._dispatch.scope import any_active, dispatch
from abstract_api.errors import ArgumentError, IndexingError, RangeError, ShapeError

__all__ = ["take", "take_along_axis"]

_Combine = Callable[..., Tensor]
_WHOLE = (Ellipsis,)
_COPIES_PER_INDEX = 8
"""About how many elements can be copied in the time that it takes to index one."""
_ARRAYS = (Tensor, np.ndarray, list, tuple, range, bool, np.bool_)


def _entries(key: Any) -> tuple[Key, bool]:
    """The entries of a key, and whether any of them is an array."""
    entries = key if isinstance(key, tuple) else (key,)
    if any_active():
        entries = tuple(map(as_traced_slice, entries))
    for entry in entries:
        if isinstance(entry, (*_ARRAYS, TracedSlice)):
            return entries, True
    return entries, False


def _index_tensor(entry: Any, device: AbstractContext) -> Tensor:
    try:
        index = entry if isinstance(entry, Tensor) else xp.asarray(entry, device=device)
    except RangeError as error:
        raise IndexingError(f"cannot index: {error}") from None
    if index.dtype is dt.uint64:
        # Beyond int64 an index is out of range anyway, and must not wrap to a negative one.
        return xp.astype(xp.minimum(index, 2**63 - 1), dt.int64)
    if isinstance(entry, list | tuple | range) and not index.size:
        return xp.astype(index, dt.int64)
    if index.dtype not in dt.INTEGRAL:
        raise IndexingError(f"an index tensor holds integers, not {index.dtype}")
    return index


class _Selection:
    """A key that holds arrays, as a basic key and then a gather along some axes of its result."""

    def __init__(self, x: Tensor, entries: Key) -> None:
        entries = tuple(e if isinstance(e, _ARRAYS) else KEY.convert((e,))[0] for e in entries)
        places = [i for i, entry in enumerate(entries) if self._gathers(entry)]
        x.shape  # noqa: B018 - raises if the rank is unknown
        full = expand_ellipsis(entries, x.spec)
        axes = [i for i, entry in enumerate(full) if self._gathers(entry)]
        self.indices = [_index_tensor(full[axis], x.device) for axis in axes]
        self.key = tuple(slice(None) if i in axes else entry for i, entry in enumerate(full))
        self.whole = all(map(is_full, self.key))
        self.axes = axes
        self.order = axes + [axis for axis in range(len(full)) if axis not in axes]
        # As in NumPy, adjacent arrays put their dimensions in their place; others put them first.
        self.start = start = axes[0] if places == list(range(places[0], places[-1] + 1)) else 0
        self.rank = rank = max(index.ndim for index in self.indices)
        ndim = rank + len(full) - len(axes)
        self.result_order = [*range(rank, rank + start), *range(rank), *range(rank + start, ndim)]

    @staticmethod
    def _gathers(entry: object) -> bool:
        return entry is not None and entry is not Ellipsis and not isinstance(entry, slice)

    def source(self, x: Tensor) -> Tensor:
        """The part of `x` that the basic key selects, with the gathered axes in front."""
        return _permute(x if self.whole else SLICE(x, key=self.key), self.order)

    def get(self, x: Tensor) -> Tensor:
        return _permute(GATHER(self.source(x), *self.indices), self.result_order)

    def update(self, x: Tensor, scatter: _Combine, value: Tensor) -> Tensor:
        if (grid := self._grid(x)) is not None:
            return scatter(x, _fitted(value, _selected(x, grid)), *grid)
        source = self.source(x)
        selected = _selected(source, self.indices)
        value = _fitted(value, tuple(selected[axis] for axis in self.result_order))
        result = scatter(
            source, _permute(value, inverse_permutation(self.result_order)), *self.indices
        )
        result = _permute(result, inverse_permutation(self.order))
        return result if self.whole else UPDATE_SLICE(x, result, key=self.key)

    def _grid(self, x: Tensor) -> list[Tensor] | None:
        """The whole key as indices into the leading axes of `x`, unless they would be too many.

        A write by these is one scatter on `x` itself, which can be done in place.
        """
        end = 1 + max(i for i, e in enumerate(self.key) if i in self.axes or not is_full(e))
        if end == len(self.axes):
            return self.indices
        axes = [i for i in range(end) if self.key[i] is not None]
        sizes = {i: size for i, size in zip(axes, x.shape, strict=False) if i not in self.axes}
        partial = {}
        if not symbols((x.shape, self.key, *(index.shape for index in self.indices))):
            bounds = {i: self.key[i].indices(size) for i, size in sizes.items()}
            partial = {i: each for i, each in bounds.items() if not is_full(self.key[i])}
            count = math.prod(len(range(*each)) for each in bounds.values())
            count *= element_count(_selected(x, self.indices)[: self.rank])
            if count * _COPIES_PER_INDEX > x.size:
                return None
        elif not all(is_full(self.key[i]) for i in sizes):
            return None

        # Each index gets a trailing axis for each later axis of the result that the grid spans.
        spanned = self.rank + end - len(self.axes)
        others = [i for i in range(end) if i not in self.axes]
        grid = dict(zip(self.axes, self.indices, strict=True))
        grid = {i: _padded(index, len(others) - self.start) for i, index in grid.items()}
        for i, size in sizes.items():
            place = self.result_order.index(self.rank + others.index(i))
            if i in partial:
                positions = xp.arange(*partial[i], device=x.device)
            else:
                positions = IOTA.create(x.device, size=size)
            grid[i] = _padded(positions, spanned - place - 1)
        return [grid[i] for i in axes]


def _padded(index: Tensor, count: int) -> Tensor:
    return xp.reshape(index, (*index.shape, *[1] * count)) if count and index.ndim else index


def _selected(x: Tensor, indices: list[Tensor]) -> Shape:
    specs = tuple(t.spec for t in (x, *indices))
    return GATHER.resolve(specs, NO_ATTRS).outputs[0].shape  # type: ignore[no-any-return]


def _fitted(value: Tensor, shape: Shape) -> Tensor:
    value = _without_leading_ones(value, len(shape))
    fits = value.ndim == len(shape) and all(map(same, value.shape, shape))
    return value if fits else xp.broadcast_to(value, shape)


def _permute(x: Tensor, order: list[int]) -> Tensor:
    return x if order == sorted(order) else xp.permute_dims(x, order)


def _without_leading_ones(value: Tensor, ndim: int) -> Tensor:
    extra = value.ndim - ndim
    if extra > 0 and all(same(size, 1) for size in value.shape[:extra]):
        return xp.reshape(value, value.shape[extra:])
    return value


def get(x: Tensor, key: Any) -> Tensor:
    """`x[key]`."""
    if (attrs := plain_key_attrs(key)) is not None:
        return as_view_of(x, key, apply1(SLICE, x, attrs))
    entries, has_arrays = _entries(key)
    if not has_arrays:
        attrs = SLICE.bind({"key": entries})
        return as_view_of(x, attrs["key"], apply1(SLICE, x, attrs))
    if keys := first_traced_slice(x, entries):
        part = fresh(x[keys[0]][keys[1]])
    else:
        widened, indices = masks.as_indices(x, entries)
        part = _Selection(widened, indices).get(widened)
    if all(map(_is_basic, entries)):
        return as_view_of(x, tuple(map(_snapshot, entries)), part)
    return part


def _is_basic(entry: Any) -> bool:
    """Whether an entry makes a view. A 0-d int tensor does, as `jit` may pass one for an int."""
    if isinstance(entry, Tensor):
        return entry.dtype in dt.INTEGRAL and entry.spec.shape == ()
    return not isinstance(entry, _ARRAYS)


def _snapshot(entry: Any) -> Any:
    if isinstance(entry, TracedSlice):
        return entry
    return fresh(entry) if isinstance(entry, Tensor) else KEY.convert((entry,))[0]


class At:
    """`x.at`: index it, then call one of these for an updated tensor."""

    def __init__(self, x: Tensor, key: Any = _WHOLE) -> None:
        self._x = x
        self._key = key

    def __getitem__(self, key: Any) -> At:
        if self._key is not _WHOLE:
            raise IndexingError("index x.at once: write x.at[i, j], not x.at[i][j]")
        return At(self._x, key)

    def set(self, value: Operand, /) -> Tensor:
        """Replace the selected elements. Of repeated indices, the last wins."""
        return self._update(value, SCATTER, None)

    def add(self, value: Operand, /) -> Tensor:
        """Add to the selected elements. Repeated indices accumulate."""
        return self._update(value, SCATTER_ADD, xp.add)

    def max(self, value: Operand, /) -> Tensor:
        """Raise the selected elements to at least `value`."""
        return self._update(value, SCATTER_MAX, xp.maximum)

    def min(self, value: Operand, /) -> Tensor:
        """Lower the selected elements to at most `value`."""
        return self._update(value, scatter_min, xp.minimum)

    def multiply(self, value: Operand, /) -> Tensor:
        """Multiply the selected elements. Repeated indices accumulate."""
        return self._update(value, scatter_multiply, xp.multiply)

    def _update(self, value: Operand, scatter: _Combine, combine: _Combine | None) -> Tensor:
        x = self._x
        updates = assignable(value, x)
        entries, has_arrays = _entries(self._key)
        if has_arrays:
            if keys := first_traced_slice(x, entries):
                part = At(x[keys[0]], keys[1])._update(updates, scatter, combine)  # noqa: SLF001
                return x.at[keys[0]].set(part)
            if (mask := masks.aligned(x, entries, updates)) is not None:
                updates = xp.broadcast_to(updates, x.shape)
                return xp.where(mask, combine(x, updates) if combine else updates, x)
            widened, entries = masks.as_indices(x, entries)
            result = _Selection(widened, entries).update(widened, scatter, updates)
            return result if widened is x else xp.reshape(result, x.shape)
        key = plain_key_attrs(entries) or SLICE.bind({"key": entries})
        if combine is not None:
            updates = combine(apply1(SLICE, x, key), updates)
        if updates.spec.shape and x.spec.shape is not None:
            ndim = len(SLICE.resolve((x.spec,), key).outputs[0].shape)
            updates = _without_leading_ones(updates, ndim)
        return wrap(dispatch(UPDATE_SLICE, (x.handle, updates.handle), key)[0])


def _tensor_and_index(x: Operand, indices: Operand) -> tuple[Tensor, Tensor]:
    device = device_of((x, indices))
    return xp.asarray(as_tensors([x], device)[0]), _index_tensor(indices, device)


def take(x: Operand, indices: Operand, /, *, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along `axis`, which only a vector may leave out."""
    x, indices = _tensor_and_index(x, indices)
    if axis is None and x.ndim != 1:
        raise ArgumentError(f"take: needs an axis for a {x.spec}")
    axis = checked_axis("take", 0 if axis is None else axis, x.ndim)
    return fresh(x[along(axis, indices)])


def take_along_axis(x: Operand, indices: Operand, /, *, axis: int = -1) -> Tensor:
    """For each element of `indices`, the element of `x` at that position along `axis`."""
    x, indices = _tensor_and_index(x, indices)
    if x.ndim != indices.ndim:
        specs = f"{x.spec} and {indices.spec}"
        raise ShapeError(f"take_along_axis: {specs} must have the same rank")
    axis = checked_axis("take_along_axis", axis, x.ndim)
    grid = [
        indices
        if i == axis
        else xp.arange(size, device=x.device)[(..., *[None] * (x.ndim - i - 1))]
        for i, size in enumerate(x.shape)
    ]
    return GATHER(x, *grid)
