"""Finding elements: those that are non-zero, distinct, or members of another tensor.

Distinct values come sorted, complex ones by their real part first. Each NaN is distinct, and -0.0
equals 0.0.
"""

from __future__ import annotations

from typing import NamedTuple

from abstract_api._array import namespace as xp
from abstract_api._array.define.op import as_tensors, common_dtype, device_of, tensor_of
from abstract_api._array.index.masks import true_positions
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._support.public_paths import pickled
from abstract_api.errors import ShapeError

__all__ = ["isin", "nonzero", "unique_all", "unique_counts", "unique_inverse", "unique_values"]


def nonzero(x: Operand, /) -> tuple[Tensor, ...]:
    """The indices of the non-zero elements, one tensor for each axis. It cannot be traced."""
    x = tensor_of(x)
    if not x.ndim:
        raise ShapeError("nonzero: needs one dimension or more")
    return true_positions(xp.astype(x, dt.bool), "nonzero", "Use ab.where or ab.count_nonzero")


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


def _runs(flat: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sorting order, where each run of equals starts in it, and each element's run."""
    order = lexical_order(flat)
    ordered = flat[order]
    starts = xp.ones_like(flat, dtype=dt.bool).at[1:].set(ordered[1:] != ordered[:-1])
    return order, starts, xp.zeros_like(order).at[order].set(xp.cumulative_sum(starts) - 1)


def unique_all(x: Operand, /) -> UniqueAll:
    """The distinct values, where each first occurs, which each element is, and their counts."""
    x = tensor_of(x)
    flat = xp.reshape(x, -1)
    order, starts, runs = _runs(flat)
    (edges,) = true_positions(
        starts, "finding unique values", "Use ab.sort, or count with .at[].add"
    )
    first = order[edges]
    return UniqueAll(flat[first], first, xp.reshape(runs, x.shape), xp.diff(edges, append=x.size))


def unique_counts(x: Operand, /) -> UniqueCounts:
    """The distinct values, and how often each occurs."""
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Operand, /) -> UniqueInverse:
    """The distinct values, and which of them each element is."""
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Operand, /) -> Tensor:
    """The distinct values."""
    return unique_all(x).values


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
