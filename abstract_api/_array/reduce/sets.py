"""Finding elements: those that are non-zero, distinct, or members of another tensor.

Distinct values come sorted, complex ones by their real part first. Each NaN is distinct, and -0.0
equals 0.0.
"""

from __future__ import annotations

from itertools import compress
from typing import Any, NamedTuple

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import assignable
from abstract_api._array.define.arguments import checked_axis, checked_count
from abstract_api._array.define.op import as_tensors, common_dtype, device_of, tensor_of
from abstract_api._array.index.masks import true_positions
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Size, same
from abstract_api._core.shapes import element_count
from abstract_api._support.public_paths import pickled
from abstract_api.errors import ShapeError

__all__ = [
    "isin",
    "nonzero",
    "unique",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
]


def nonzero(x: Operand, /, *, size: int | None = None, fill_value: Any = 0) -> tuple[Tensor, ...]:
    """The indices of the non-zero elements, one tensor for each axis.

    To be traced it needs a `size`. It then gives the first so many, padded with `fill_value`.
    """
    x = tensor_of(x)
    if not x.ndim:
        raise ShapeError("nonzero: needs one dimension or more")
    mask = xp.astype(x, dt.bool)
    if size is None:
        return true_positions(mask, "nonzero", "Give it a fixed `size=`")
    flat = _first_true(xp.flatten(mask), checked_count("nonzero", "size", size))
    fills = fill_value if isinstance(fill_value, tuple) else (fill_value or 0,) * x.ndim
    if len(fills) != x.ndim:
        raise ShapeError(f"nonzero: {len(fills)} fill values do not fit a {x.spec}")
    strides = [element_count(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    return tuple(
        xp.where(flat < x.size, flat // stride % length, fill)
        for stride, length, fill in zip(strides, x.shape, fills, strict=True)
    )


def _first_true(mask: Tensor, size: Size) -> Tensor:
    """The positions of the first `size` true elements, and the length of `mask` for the rest."""
    return xp.searchsorted(xp.cumulative_sum(mask), xp.arange(size, device=mask.device) + 1)


def lexical_order(x: Tensor) -> Tensor:
    """`argsort` along the last axis, which also takes complex numbers."""
    if x.dtype not in dt.COMPLEX:
        return xp.argsort(x)
    by_imag = xp.argsort(xp.imag(x))
    return xp.take_along_axis(by_imag, xp.argsort(xp.take_along_axis(xp.real(x), by_imag)))


@pickled
class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


@pickled
class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


@pickled
class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _runs(rows: Tensor, equal_nan: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """The order that sorts numbers or rows, where each run of equals starts, and each one's run."""
    if rows.ndim == 1:
        order = lexical_order(rows)
    else:
        order = xp.arange(rows.shape[0], device=rows.device)
        for column in xp.unstack(rows, axis=1)[::-1]:
            order = order[lexical_order(column[order])]
    ordered = rows[order]
    differs = ordered[1:] != ordered[:-1]
    if equal_nan:
        differs &= ~(xp.isnan(ordered[1:]) & xp.isnan(ordered[:-1]))
    differs = differs if rows.ndim == 1 else xp.any(differs, axis=1)
    starts = xp.ones_like(order, dtype=dt.bool).at[1:].set(differs)
    return order, starts, xp.zeros_like(order).at[order].set(xp.cumulative_sum(starts) - 1)


def _unique(rows: Tensor, size: Size | None, fill: Operand | None, equal_nan: bool) -> UniqueAll:
    order, starts, runs = _runs(xp.stop_gradient(rows), equal_nan)
    count = rows.shape[0]
    if size is None:
        (edges,) = true_positions(starts, "finding unique values", "Give it a fixed `size=`")
        first = order[edges]
        return UniqueAll(rows[first], first, runs, xp.diff(edges, append=count))
    edges = _first_true(starts, checked_count("unique", "size", size) + 1)
    is_found = edges[:-1] < count
    if same(count, 0):
        rows, order = xp.zeros((1, *rows.shape[1:]), dtype=rows.dtype, device=rows.device), edges
    first = order[xp.where(is_found, edges[:-1], 0)]
    values = rows[first]
    if fill is not None:
        values = xp.where(
            is_found[(..., *[None] * (rows.ndim - 1))], values, assignable(fill, rows)
        )
    return UniqueAll(values, first, runs, xp.diff(edges))


def unique_all(
    x: Operand, /, *, size: int | None = None, fill_value: Operand | None = None
) -> UniqueAll:
    """The distinct values, where each first occurs, which each element is, and their counts.

    To be traced it needs a `size`. It then gives the least so many values, padded with `fill_value`
    or else the least of all, which have counts of 0.
    """
    x = tensor_of(x)
    found = _unique(xp.flatten(x), size, fill_value, equal_nan=False)
    return found._replace(inverse_indices=xp.reshape(found.inverse_indices, x.shape))


def unique_counts(
    x: Operand, /, *, size: int | None = None, fill_value: Operand | None = None
) -> UniqueCounts:
    """The distinct values, and how often each occurs. See `unique_all`."""
    found = unique_all(x, size=size, fill_value=fill_value)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(
    x: Operand, /, *, size: int | None = None, fill_value: Operand | None = None
) -> UniqueInverse:
    """The distinct values, and which of them each element is. See `unique_all`."""
    found = unique_all(x, size=size, fill_value=fill_value)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(
    x: Operand, /, *, size: int | None = None, fill_value: Operand | None = None
) -> Tensor:
    """The distinct values. See `unique_all`."""
    return unique_all(x, size=size, fill_value=fill_value).values


def unique(
    x: Operand,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    size: int | None = None,
    fill_value: Operand | None = None,
) -> Any:
    """The distinct values, or slices along `axis`, and in a tuple what else is asked for.

    As in NumPy, all NaNs count as one value. `size` and `fill_value` are as for `unique_all`.
    """
    x = tensor_of(x)
    if axis is None:
        values, first, inverse, counts = _unique(xp.flatten(x), size, fill_value, equal_nan)
        inverse = xp.reshape(inverse, x.shape)
    else:
        slices = xp.moveaxis(x, checked_axis("unique", axis, x.ndim), 0)
        rows = xp.flatten(slices, 1) if x.ndim > 1 else slices
        values, first, inverse, counts = _unique(rows, size, fill_value, equal_nan)
        values = xp.moveaxis(xp.reshape(values, (values.shape[0], *slices.shape[1:])), 0, axis)
    more = [*compress((first, inverse, counts), (return_index, return_inverse, return_counts))]
    return (values, *more) if more else values


def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` equals some element of `x2`."""
    device = device_of((x1, x2))
    a, b = as_tensors((x1, x2), device)
    if not isinstance(a, Tensor):
        found = xp.any(xp.equal(a, b))
    elif not isinstance(b, Tensor):
        found = a == b
    else:
        dtype = common_dtype((a, b))
        both = xp.concat([xp.astype(x, dtype, copy=False) for x in (a, b)], axis=None)
        runs = _runs(xp.stop_gradient(both))[2]
        in_b = xp.zeros_like(runs, dtype=dt.bool).at[runs[a.size :]].set(True)
        found = xp.reshape(in_b[runs[: a.size]], a.shape)
    return ~found if invert else found
