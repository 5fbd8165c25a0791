"""Pooling to a given size. Output `i` of `m` covers the inputs from `i / m` to `(i + 1) / m`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.op import floats_of, fresh, tensor_of
from abstract_api._array.nn.windows import spatial_rank
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core.dims import same
from abstract_api.errors import ShapeError
from abstract_api.nn._arguments import checked_size

Sizes = int | Sequence[int | None]


def _pooled(
    name: str, x: Tensor, output_size: Sizes, reduce: Callable[[Tensor, int, int], Tensor]
) -> Tensor:
    rank = spatial_rank(name, x)
    sizes = output_size if isinstance(output_size, tuple | list) else [output_size] * rank
    if len(sizes) != rank:
        raise ShapeError(
            f"{name}: the size {output_size} does not fit the spatial axes of {x.spec}"
        )
    # The last axis goes first, so that of equal maxima the first in row-major order wins.
    for axis in reversed(range(2, x.ndim)):
        if sizes[axis - 2] is not None:
            x = reduce(x, axis, checked_size(name, "output_size", sizes[axis - 2]))
    return fresh(x)


def _windows(x: Tensor, axis: int, count: int) -> tuple[Tensor, Tensor | None]:
    """The windows along a new axis after `axis`, and if their lengths differ, a mask."""
    size, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
    if same(size % count, 0):
        return xp.reshape(x, (*before, count, size // count, *after)), None
    i = xp.arange(count, device=x.device)[:, None]
    stops = ((i + 1) * size + count - 1) // count
    places = i * size // count + xp.arange((size + count - 1) // count + 1, device=x.device)
    counted = (places < stops)[(..., *[None] * len(after))]
    return xp.take(x, xp.minimum(places, stops - 1), axis=axis), counted


def _mean(x: Tensor, axis: int, count: int) -> Tensor:
    windows, counted = _windows(x, axis, count)
    if counted is None:
        return xp.mean(windows, axis=axis + 1)
    return xp.sum(xp.where(counted, windows, 0), axis=axis + 1) / xp.sum(counted, axis=1)


def _max(x: Tensor, axis: int, count: int) -> Tensor:
    windows = _windows(x, axis, count)[0]
    first = xp.argmax(windows, axis=axis + 1, keepdims=True)
    return xp.squeeze(xp.take_along_axis(windows, first, axis=axis + 1), axis + 1)


def adaptive_avg_pool(x: Operand, /, output_size: Sizes) -> Tensor:
    """The means of windows that take (batch, channels, *spatial) to this size. None keeps one."""
    (x,) = floats_of(x)
    return xp.astype(
        _pooled("adaptive_avg_pool", widened(x), output_size, _mean), x.dtype, copy=False
    )


def adaptive_max_pool(x: Operand, /, output_size: Sizes) -> Tensor:
    """Like `adaptive_avg_pool`, with the greatest value of each window."""
    return _pooled("adaptive_max_pool", tensor_of(x), output_size, _max)
