"""Repeating, rolling, padding and masking out, written with reshapes and indexing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import assignable
from abstract_api._array.define.arguments import (
    check_choice,
    check_matrices,
    checked_axis,
    checked_count,
    checked_int,
    sizes_agree,
)
from abstract_api._array.define.op import fresh, tensor_of
from abstract_api._array.index.masks import data_dependent
from abstract_api._array.shape.manipulation import along
from abstract_api._array.tensor import Axes, Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Size, larger, same
from abstract_api._core.host import SEQUENCE_TYPES, host_array
from abstract_api._core.shapes import with_size
from abstract_api._core.specs import spec_of
from abstract_api.errors import DTypeError, ShapeError

__all__ = ["pad", "repeat", "roll", "tile", "tril", "triu"]


def _is_listed(value: Any) -> bool:
    return isinstance(value, SEQUENCE_TYPES) or (hasattr(value, "ndim") and value.ndim > 0)


def _listed(value: Any) -> list[Any]:
    return list(value) if _is_listed(value) else [value]


def tile(x: Operand, repetitions: int | Sequence[int], /) -> Tensor:
    """`x` as a whole, repeated this often along each axis."""
    x = tensor_of(x)
    counts = [checked_count("tile", "repetitions", count) for count in _listed(repetitions)]
    counts = [1] * (x.ndim - len(counts)) + counts
    x = x[(None,) * (len(counts) - x.ndim)]
    for axis, count in enumerate(counts):
        x = _repeat_evenly(x, axis, count, axis)
    return x


def _repeat_evenly(x: Tensor, axis: int, count: Size, position: int) -> Tensor:
    """Stretch a new axis at `position`, which is before or after `axis`, and merge the two."""
    if same(count, 1):
        return fresh(x)
    before, after = x.shape[:position], x.shape[position:]
    stretched = xp.broadcast_to(x[along(position, None)], (*before, count, *after))
    return xp.reshape(stretched, with_size(x.shape, axis, x.shape[axis] * count))


def repeat(x: Operand, repeats: Operand, /, *, axis: int | None = None) -> Tensor:
    """Each slice along `axis`, repeated as often as `repeats` says. None flattens `x` first."""
    x = tensor_of(x)
    if axis is None:
        x, axis = xp.reshape(x, -1), 0
    axis = checked_axis("repeat", axis, x.ndim)
    if not isinstance(repeats, (Tensor, np.ndarray, *SEQUENCE_TYPES)):
        return _repeat_evenly(x, axis, checked_count("repeat", "repeats", repeats), axis + 1)
    if isinstance(repeats, Tensor) and repeats.device is x.device:
        return x.device.map_parts(lambda x, n: _repeat_each(x, n, axis), x, repeats)
    return _repeat_each(x, repeats, axis)


def _repeat_each(x: Tensor, repeats: Operand, axis: int) -> Tensor:
    with data_dependent("repeat with a tensor of counts", "Give the counts as an int or a list"):
        counts = host_array(repeats)
    if counts.size and dt.as_dtype(counts.dtype) not in dt.INTEGRAL:
        raise DTypeError(f"repeat: the counts must be integers, not {counts.dtype}")
    checked_count("repeat", "repeats", counts.min() if counts.size else 0)
    if counts.size == 1 and counts.ndim <= 1:
        return _repeat_evenly(x, axis, int(counts.item()), axis + 1)
    if not sizes_agree(x, counts.shape, [x.shape[axis]]):
        raise ShapeError(f"repeat: {counts.shape} counts do not fit axis {axis} of {x.spec}")
    spec_of((sum(counts.tolist()),), dt.int64)  # Refuses a total that would overflow in NumPy.
    return xp.take(x, np.repeat(np.arange(counts.size), counts.astype(np.int64)), axis=axis)


def roll(x: Operand, /, shift: int | Sequence[int], *, axis: Axes = None) -> Tensor:
    """`x` with its elements moved around in a ring, along each given axis or else flattened."""
    x = tensor_of(x)
    shifts = [checked_int("roll", "shift", step) for step in _listed(shift)]
    if axis is None:
        return xp.reshape(roll(xp.reshape(x, -1), sum(shifts), axis=0), x.shape)
    axes = [checked_axis("roll", a, x.ndim) for a in _listed(axis)]
    if len(shifts) == 1:
        shifts *= len(axes)
    if len(shifts) != len(axes):
        raise ShapeError(f"roll: {len(shifts)} shifts do not fit {len(axes)} axes")
    result = fresh(x)
    for step, a in zip(shifts, axes, strict=True):
        cut = -step % larger(x.shape[a], 1)
        parts = result[along(a, slice(cut, None))], result[along(a, slice(cut))]
        result = xp.reshape(xp.concat(parts, axis=a), x.shape)
    return result


def _above_diagonal(name: str, x: Tensor) -> Tensor:
    """For each position of a matrix, the number of its diagonal."""
    check_matrices(name, x)
    rows, columns = (xp.arange(size, device=x.device) for size in x.shape[-2:])
    return columns - rows[:, None]


def tril(x: Operand, /, *, k: int = 0) -> Tensor:
    """`x` with zeros above the `k`-th diagonal of each matrix."""
    x = tensor_of(x)
    return xp.where(_above_diagonal("tril", x) <= checked_int("tril", "k", k), x, False)


def triu(x: Operand, /, *, k: int = 0) -> Tensor:
    """`x` with zeros below the `k`-th diagonal of each matrix."""
    x = tensor_of(x)
    return xp.where(_above_diagonal("triu", x) >= checked_int("triu", "k", k), x, False)


def pad(
    x: Operand,
    pad_width: Any,
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    *,
    constant_values: Operand = 0,
) -> Tensor:
    """`x` with a border, as in NumPy. The width is an int, a pair, or a pair for each axis."""
    x = tensor_of(x, constant_values)
    check_choice("pad", "mode", mode, ("constant", *_SOURCES))
    listed = _listed(pad_width)
    nested = any(map(_is_listed, listed))
    pairs = list(map(_listed, listed)) if nested or not listed else [listed]
    if len(pairs) not in (1, x.ndim) or any(len(pair) not in (1, 2) for pair in pairs):
        raise ShapeError(f"pad: the widths {pad_width} do not fit a {x.spec}")
    widths = [[checked_count("pad", "pad_width", pair[i]) for i in (0, -1)] for pair in pairs]
    widths = widths * x.ndim if len(widths) == 1 else widths
    sides = list(zip(widths, x.shape, strict=True))
    if mode == "constant":
        shape = [before + size + after for (before, after), size in sides]
        border = xp.broadcast_to(assignable(constant_values, x), shape)
        return border.at[tuple(slice(before, before + size) for (before, _), size in sides)].set(x)
    for axis, ((before, after), size) in enumerate(sides):
        if same(before + after, 0):
            continue
        if same(size, 0):
            raise ShapeError(f"pad: mode {mode!r} cannot extend the empty axis {axis}")
        positions = xp.arange(-before, size + after, device=x.device)
        x = xp.take(x, _SOURCES[mode](positions, size), axis=axis)
    return fresh(x)


def _bounce(positions: Tensor, period: Size, top: Size) -> Tensor:
    folded = positions % period
    return xp.minimum(folded, top - folded)


_SOURCES: dict[str, Callable[[Tensor, Size], Tensor]] = {
    "edge": lambda i, n: xp.clip(i, 0, n - 1),
    "reflect": lambda i, n: _bounce(i, 2 * n - 2, 2 * n - 2),
    "symmetric": lambda i, n: _bounce(i, 2 * n, 2 * n - 1),
    "wrap": lambda i, n: i % n,
}
PADDING_MODES: dict[str, Any] = {
    "zeros": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}
"""The mode of `pad` for each of torch's."""
