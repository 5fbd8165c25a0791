"""What shape rules are written with: equality of sizes, broadcasting and axes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from abstract_api._core.dims import Dim, Size, bounds, per_part, same
from abstract_api.errors import AxisError, ShapeError

Shape = tuple[Any, ...]
"""Sizes: ints, and under tracing `Dim`s too. Typed loosely so that eager code sees plain ints."""

Equality = tuple[Size, Size]

_assumed: ContextVar[list[Equality]] = ContextVar("abstract_api.assumed")


@contextmanager
def collect_equalities() -> Iterator[list[Equality]]:
    """Gather the equalities that `unify` has to assume, so that a graph can check them later."""
    assumed: list[Equality] = []
    token = _assumed.set(assumed)
    try:
        yield assumed
    finally:
        _assumed.reset(token)


def unify(a: Size, b: Size) -> Size | None:
    """The size that `a` and `b` both are, or None if they cannot be equal.

    Where only the call can tell, they are assumed equal and the assumption is recorded.
    """
    if same(a, b):
        return a
    low, high = bounds(a - b)
    if low > 0 or high < 0 or any(gaps := per_part(a - b)):
        return None
    if not gaps:
        _assumed.get().append((a, b))
    return b if isinstance(a, Dim) and not isinstance(b, Dim) else a


def format_shape(shape: Shape) -> str:
    """A shape as messages show it."""
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def element_count(shape: Sequence[Any]) -> Any:
    """The number of elements in a tensor of this shape."""
    return math.prod(shape)


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    """`shape` with another size along an axis, which is counted from the front."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def stretches(size: Size, to: Size) -> bool:
    """Whether `size` is repeated to fill `to`.

    It is if it is 1. A symbolic size is only if it cannot exceed 1, as after `x[:1]`, and `to` can.
    """
    return bounds(size)[1] == 1 < bounds(to)[1] if isinstance(size, Dim) else size == 1


def _fits(size: Size, to: Size) -> Size | None:
    """What `size` becomes when it is broadcast to `to`, or None if it cannot be."""
    if stretches(size, to):
        return None if unify(size, 1) is None else to
    return unify(to, size)


def broadcast(*shapes: Shape) -> Shape:
    """The shape that these broadcast to."""
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            so_far = result[axis]
            joined = _fits(so_far, size) if stretches(so_far, size) else _fits(size, so_far)
            if joined is None:
                listed = " with ".join(map(format_shape, shapes))
                raise ShapeError(f"cannot broadcast {listed}: {so_far} != {size}")
            result[axis] = joined
    return tuple(result)


def check_broadcasts_to(shape: Shape, target: Shape) -> None:
    """Raise unless `shape` broadcasts to exactly `target`."""
    if len(shape) > len(target) or None in map(_fits, reversed(shape), reversed(target)):
        raise ShapeError(f"cannot broadcast {format_shape(shape)} to {format_shape(target)}")


def normalize_axis(axis: int, ndim: int) -> int:
    """`axis` counted from the front."""
    if not -ndim <= axis < ndim:
        raise AxisError(f"axis {axis} is out of range for {ndim} dimension{'s' * (ndim != 1)}")
    return axis % ndim


def normalize_axes(axes: Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given. None means all of them."""
    if axes is None:
        return tuple(range(ndim))
    result = tuple(normalize_axis(axis, ndim) for axis in axes)
    if len(set(result)) != len(result):
        raise ShapeError(f"an axis is repeated in {tuple(axes)}")
    return result
