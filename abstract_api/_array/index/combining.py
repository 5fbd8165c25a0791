"""Scatters that the primitives lack, called as those are: `scatter(x, updates, *indices)`."""

from __future__ import annotations

from abstract_api._array import namespace as xp
from abstract_api._array.index.gathering import GATHER, SCATTER, SCATTER_MAX
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.shapes import element_count


def scatter_min(x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
    """The maximum in the reversed order. `-x` would overflow for the least integer."""
    reverse = xp.negative if x.dtype in dt.FLOATING else xp.bitwise_invert
    return reverse(SCATTER_MAX(reverse(x), reverse(updates), *indices))


def scatter_multiply(x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
    """Sorts the updates by place, multiplies each run of them, and writes its last product."""
    flat = [xp.reshape(index, -1) for index in xp.broadcast_arrays(*indices)]
    count, row = int(element_count(flat[0].shape)), x.shape[len(indices) :]
    place = xp.zeros((), dtype=dt.int64, device=x.device)
    for index, size in zip(flat, x.shape, strict=False):
        place = place * size + xp.astype(index, dt.int64) % size
    order = xp.argsort(place)
    place, flat = place[order], [index[order] for index in flat]
    products, reach = xp.reshape(updates, (count, *row))[order], 1
    while reach < count:
        in_run = (place[reach:] == place[:-reach])[(..., *[None] * len(row))]
        products = products.at[reach:].multiply(xp.where(in_run, products[:-reach], 1))
        reach *= 2
    return SCATTER(x, GATHER(x, *flat) * products, *flat)
