"""Checks for the arguments of functions that are written in ops, and are not ops themselves."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from abstract_api._array.tensor import Tensor
from abstract_api._core.attributes import AXES, SIZE
from abstract_api._core.dims import Size, bounds
from abstract_api._core.shapes import collect_equalities, normalize_axes, unify
from abstract_api._dispatch.scope import home
from abstract_api._dispatch.tracing import TracingContext
from abstract_api.errors import ArgumentError, ShapeError, TracingError
from abstract_api.rtti import cast


def checked_axes(name: str, axes: object, ndim: int) -> tuple[int, ...]:
    """The `axis` argument of the function `name`, counted from the front."""
    try:
        return normalize_axes(None if axes is None else AXES.convert(axes), ndim)
    except ShapeError as error:
        raise type(error)(f"{name}: {error}") from None
    except TypeError:
        raise ArgumentError(f"{name}: an axis must be an int, not {axes!r}") from None


def checked_axis(name: str, axis: object, ndim: int) -> int:
    """`checked_axes`, for exactly one axis."""
    return checked_axes(name, [axis], ndim)[0]


def checked_int(name: str, argument: str, value: object) -> Any:
    """An argument of the function `name` that must be an int or a `Dim`."""
    try:
        return SIZE.convert(value)
    except TracingError:
        raise
    except TypeError:
        raise ArgumentError(f"{name}: `{argument}` must be an int, not {value!r:.80}") from None


def checked_count(name: str, argument: str, value: object) -> Any:
    """`checked_int`, for an argument that may not be negative."""
    count = checked_int(name, argument, value)
    if bounds(count)[1] < 0:
        raise ArgumentError(f"{name}: `{argument}` cannot be negative, but is {count}")
    return count


def check_choice(name: str, argument: str, value: object, choices: Iterable[str]) -> None:
    """Raise unless an argument of the function `name` is one of these words."""
    *others, last = words = list(choices)
    if not isinstance(value, str) or value not in words:
        listed = ", ".join(f'"{word}"' for word in others) + f' or "{last}"'
        raise ArgumentError(f"{name}: `{argument}` must be {listed}, not {value!r:.80}")


def sizes_agree(x: Tensor, first: Sequence[Size], second: Sequence[Size]) -> bool:
    """Whether the sizes can be equal. For symbolic ones, the graph of `x` checks at each call."""
    with collect_equalities() as assumed:
        if len(first) != len(second) or None in map(unify, first, second):
            return False
    if assumed:
        cast(home(x.device), TracingContext).assume(assumed)
    return True


def check_matrices(name: str, x: Tensor, *, square: bool = False) -> None:
    """Raise unless `x` is a matrix or a stack of them."""
    if x.ndim < 2 or (square and not sizes_agree(x, x.shape[-1:], x.shape[-2:-1])):
        raise ShapeError(f"{name}: takes {'square ' * square}matrices, not {x.spec}")
