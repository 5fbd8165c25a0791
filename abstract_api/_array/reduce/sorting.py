"""Sorting and searching. Sorts are stable, and NaN counts as greater than any number."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import check_choice, checked_axis, checked_count
from abstract_api._array.define.inference import axis_params, promoting
from abstract_api._array.define.op import as_tensors, define, tensor_of
from abstract_api._array.define.rules import Lanes, next_axis
from abstract_api._array.shape.manipulation import along
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import INT, STRING
from abstract_api._core.dims import bounds
from abstract_api._core.shapes import element_count, with_size
from abstract_api._core.specs import TensorSpec
from abstract_api._support.public_paths import pickled
from abstract_api.errors import ArgumentError, ShapeError

__all__ = ["argsort", "searchsorted", "sort", "top_k"]

ARGSORT = define(
    "argsort",
    "x",
    attrs={"axis": INT.optional(-1)},
    dtype=promoting(dt.ORDERED, dt.int64),
    normalize=axis_params,
    shape=lambda x, axis: x.shape,
    batch=next_axis,
)


def argsort(
    x: Operand, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """The indices that sort `x` along `axis`. Equal elements always keep their order."""
    if not descending:
        return ARGSORT(x, axis=axis)
    x = tensor_of(x)
    last = x.shape[checked_axis("argsort", axis, x.ndim)] - 1
    return xp.subtract(last, xp.flip(ARGSORT(xp.flip(x, axis=axis), axis=axis), axis=axis))


def sort(x: Operand, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """`x` sorted along `axis`. Equal elements always keep their order."""
    x = tensor_of(x)
    return xp.take_along_axis(x, argsort(x, axis=axis, descending=descending), axis=axis)


@pickled
class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def top_k(
    x: Operand, k: int, /, *, axis: int = -1, mode: Literal["largest", "smallest"] = "largest"
) -> TopK:
    """The `k` largest or smallest elements along `axis`, best first. Of equals, the first wins."""
    x = tensor_of(x)
    axis, k = checked_axis("top_k", axis, x.ndim), checked_count("top_k", "k", k)
    check_choice("top_k", "mode", mode, ("largest", "smallest"))
    if bounds(x.shape[axis] - k)[1] < 0:
        raise ShapeError(f"top_k: axis {axis} of {x.spec} has fewer than {k} elements")
    best = argsort(x, axis=axis, descending=mode == "largest")[along(axis, slice(k))]
    best = xp.broadcast_to(best, with_size(x.shape, axis, k))
    return TopK(xp.take_along_axis(x, best, axis=axis), best)


def _search_params(haystack: TensorSpec, needles: TensorSpec, *, side: str) -> dict[str, Any]:
    if side not in ("left", "right"):
        raise ArgumentError(f'`side` must be "left" or "right", not {side!r}')
    if len(haystack.shape) != 1:
        raise ShapeError(f"searches a vector, not a {haystack}")
    return {"side": side}


def _search_batch(lanes: Lanes) -> Any:
    if not lanes.batched[0]:
        return lanes.again(*lanes.inputs)
    # Each lane has its own vector. Sorted in among it, a needle counts the elements before it.
    haystack, needles = lanes.inputs[0], lanes.spread(1)
    size, count = haystack.shape[1], element_count(needles.shape[1:])
    flat = xp.reshape(needles, (lanes.size, count))
    left = lanes.params["side"] == "left"
    order = argsort(xp.concat([flat, haystack] if left else [haystack, flat], axis=1))
    passed = xp.cumulative_sum(order >= count if left else order < size, axis=1)
    places = argsort(order)[:, :count] if left else argsort(order)[:, size:]
    return xp.reshape(xp.take_along_axis(passed, places), needles.shape)


SEARCHSORTED = define(
    "searchsorted",
    "x1 x2",
    attrs={"side": STRING.optional("left")},
    dtype=promoting(dt.ORDERED, dt.int64),
    normalize=_search_params,
    shape=lambda haystack, needles, side: needles.shape,
    batch=_search_batch,
)


def searchsorted(
    x1: Operand,
    x2: Operand,
    /,
    *,
    side: Literal["left", "right"] = "left",
    sorter: Operand | None = None,
) -> Tensor:
    """Where each element of `x2` would go in the sorted vector `x1`, or in `x1[sorter]`."""
    if sorter is not None:
        x1 = xp.take(as_tensors((x1, x2, sorter))[0], sorter)
    return SEARCHSORTED(x1, x2, side=side)
