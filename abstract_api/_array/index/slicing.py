"""The ops behind basic indexing: ints, slices, None and the ellipsis."""

from __future__ import annotations

import zlib
from collections.abc import Hashable
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.define.elementwise import sum_to
from abstract_api._array.define.inference import promoting
from abstract_api._array.define.op import Op, define
from abstract_api._array.define.rules import Lanes, linear, per_input
from abstract_api._core.attributes import SIZE, Attrs, AttrType
from abstract_api._core.dims import Dim, Size, bounds, larger, smaller, symbols
from abstract_api._core.shapes import Shape, check_broadcasts_to
from abstract_api._core.specs import TensorSpec
from abstract_api._support.cache import BoundedCache
from abstract_api.errors import IndexingError, TracingError

Key = tuple[Any, ...]


def _bound(value: Any) -> Size | None:
    return value if value is None or type(value) is int else SIZE.convert(value)


def _entry(entry: Any) -> Any:
    if type(entry) is int or entry is None or entry is Ellipsis:
        return entry
    try:
        if type(entry) is not slice:
            return SIZE.convert(entry)
        result = slice(_bound(entry.start), _bound(entry.stop), _bound(entry.step))
    except TracingError:
        raise
    except TypeError:
        raise IndexingError(
            f"cannot index with {entry!r:.80}: use ints, slices of ints, None, ... or int tensors"
        ) from None
    if result.step is not None and int(result.step) == 0:
        raise IndexingError("the step of a slice cannot be zero")
    return result


def _hashable(key: Key) -> Hashable:
    return tuple([(e.start, e.stop, e.step) if type(e) is slice else e for e in key])


KEY = AttrType(
    "a basic index",
    lambda key: tuple(map(_entry, key)) if isinstance(key, (tuple, list)) else (_entry(key),),
    _hashable,
)


def expand_ellipsis(key: Key, x: TensorSpec) -> list[Any]:
    """`key` with full slices in place of the ellipsis, or else after it, for the axes left over."""
    ellipses = [i for i, entry in enumerate(key) if entry is Ellipsis]
    if len(ellipses) > 1:
        raise IndexingError("an index can have only one ellipsis")
    used = sum(entry is not None and entry is not Ellipsis for entry in key)
    if used > len(x.shape):
        raise IndexingError(f"{used} indices are too many for a {x}")
    at = ellipses[0] if ellipses else len(key)
    return [*key[:at], *[slice(None)] * (len(x.shape) - used), *key[at + 1 :]]


def is_full(entry: object) -> bool:
    """Whether an entry of a key is the slice `:`."""
    return isinstance(entry, slice) and entry.start is entry.stop is entry.step is None


_faults: dict[object, str] = {}


def index_for(fault: str) -> int:
    """An index beyond any axis, whose error has this message. A graph can check only indices."""
    index = (1 << 62) + zlib.crc32(fault.encode())
    _faults[index] = fault
    return index


def out_of_range(index: object, size: object) -> IndexingError:
    """The error for an index beyond its axis."""
    if index in _faults:
        return IndexingError(_faults[index])
    return IndexingError(f"index {index} is out of range for an axis of size {size}")


def _normalize_entry(entry: Any, size: Size) -> Any:
    if isinstance(size, Dim) or symbols(entry):
        return entry  # It is normalised at the call, when the sizes are known.
    if isinstance(entry, slice):
        taken = range(*entry.indices(size))
        if len(taken) <= 1:
            return slice(taken[0], taken[0] + 1, 1) if taken else slice(0, 0, 1)
        return slice(taken.start, None if taken.stop < 0 else taken.stop, taken.step)
    if not -size <= entry < size:
        raise out_of_range(entry, size)
    return entry % size


def _slice_params(x: TensorSpec, *others: TensorSpec, key: Key) -> dict[str, Any]:
    """Kernels get a key with an entry for every axis, in range, and no ellipsis."""
    sizes = iter(x.shape)
    entries = expand_ellipsis(key, x)
    return {"key": tuple(e if e is None else _normalize_entry(e, next(sizes)) for e in entries)}


def _from_front(index: Size, size: Size) -> Size:
    low, high = bounds(index)
    if low >= 0 or high < 0:
        return index if low >= 0 else index + size
    return index + size * smaller(larger(-index, 0), 1)


def _slice_length(entry: slice, size: Size) -> Size:
    if isinstance(size, int) and not symbols(entry):
        return len(range(*entry.indices(size)))
    step = entry.step or 1
    if step == 1 and entry.stop is None and entry.start is not None and bounds(entry.start)[1] < 0:
        return smaller(size, -entry.start)
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)
    low, high = (entry.start, entry.stop) if step > 0 else (entry.stop, entry.start)
    low = lowest if low is None else larger(_from_front(low, size), lowest)
    if high is None:
        high = highest
    else:
        high = high + size if bounds(high)[1] < 0 else smaller(_from_front(high, size), highest)
    return larger((high - low + abs(step) - 1) // abs(step), 0)


def _slice_shape(x: TensorSpec, *, key: Key) -> Shape:
    sizes = iter(x.shape)
    pairs = [(entry, 1 if entry is None else next(sizes)) for entry in key]
    return tuple(
        1 if entry is None else _slice_length(entry, size)
        for entry, size in pairs
        if entry is None or isinstance(entry, slice)
    )


SLICE: Op = define(
    "slice",
    "x",
    may_alias=True,
    rearranges=True,
    attrs={"key": KEY},
    dtype=promoting(),
    normalize=_slice_params,
    shape=_slice_shape,
    vjp=per_input(lambda g, y, x, key: UPDATE_SLICE(xp.zeros_like(x, dtype=g.dtype), g, key=key)),
    jvp=linear,
    batch=lambda lanes: lanes.again(*lanes.inputs, key=(slice(None), *lanes.params["key"])),
)


_PLAIN = frozenset([int, type(None), type(Ellipsis)])
_plain_keys: BoundedCache[Hashable, Attrs] = BoundedCache(4096)


def plain_key_attrs(key: Any) -> Attrs | None:
    """The attributes of `slice` for a key made of nothing but Python ints, checked only once."""
    parts: list[object] = []
    for entry in key if type(key) is tuple else (key,):
        if type(entry) is slice:
            entry = entry.start, entry.stop, entry.step
            if not _PLAIN.issuperset(map(type, entry)):
                return None
        elif type(entry) not in _PLAIN:
            return None
        parts.append(entry)
    frozen = tuple(parts)
    return _plain_keys.get(frozen) or _plain_keys.put(frozen, SLICE.bind({"key": key}))


def _update_slice_shape(x: TensorSpec, updates: TensorSpec, *, key: Key) -> Shape:
    check_broadcasts_to(updates.shape, _slice_shape(x, key=key))
    return tuple(x.shape)


def _update_slice_batch(lanes: Lanes) -> Any:
    key = lanes.params["key"]
    ndim = sum(entry is None or isinstance(entry, slice) for entry in key)
    return lanes.again(lanes.spread(0), lanes.padded(1, ndim), key=(slice(None), *key))


UPDATE_SLICE: Op = define(
    "update_slice",
    "x updates",
    updates=lambda count: [0],
    attrs={"key": KEY},
    dtype=promoting(),
    normalize=_slice_params,
    shape=_update_slice_shape,
    vjp=per_input(
        lambda g, y, x, updates, key: UPDATE_SLICE(g, 0, key=key),
        lambda g, y, x, updates, key: sum_to(SLICE(g, key=key), updates),
    ),
    jvp=linear,
    batch=_update_slice_batch,
)
