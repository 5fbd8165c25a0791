"""Assignments to an argument that is an array, and reaches the function as a tensor.

`jit` makes them in the caller's NumPy array too. Elsewhere they are refused, so that none is lost.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from abstract_api import tree
from abstract_api._core.host import is_array
from abstract_api._core.interfaces import AbstractContext
from abstract_api._support.call_site import user_line
from abstract_api._transforms.base.leaves import with_tensors
from abstract_api.errors import TracingError


def assignments(
    subject: str, leaves: Sequence[Any], tensors: Sequence[Any], *, write_back: bool = False
) -> AbstractContextManager[None]:
    """After the block, refuse or `write_back` assignments to `tensors`, made from `leaves`."""
    pairs = [(a, x) for a, x in zip(leaves, tensors, strict=True) if a is not x and is_array(a)]
    return _watching(subject, pairs, leaves, write_back) if pairs else nullcontext()


@contextmanager
def _watching(
    subject: str, pairs: list[tuple[Any, Any]], leaves: Sequence[Any], write_back: bool
) -> Iterator[None]:
    before = [x.handle for _, x in pairs]
    yield
    changed = [pair for pair, old in zip(pairs, before, strict=True) if pair[1].handle is not old]
    values = []
    for array, x in changed:
        if obstacle := _obstacle(array, leaves) if write_back else "it gets only a copy":
            raise _refusal(subject, array, obstacle)
        try:
            values.append(np.array(x))
        except TracingError:
            raise _refusal(subject, array, "an array cannot hold a transformed value") from None
    for (array, _), value in zip(changed, values, strict=True):
        array[...] = value


def call_on_tensors(
    subject: str, device: AbstractContext, f: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`f(*args, **kwargs)`, with a tensor in place of each array, which it must not assign to."""
    leaves, structure = tree.flatten((args, kwargs))
    tensors = with_tensors(leaves, device)
    positional, named = structure.unflatten(tensors)
    with assignments(subject, leaves, tensors):
        return f(*positional, **named)


def _obstacle(array: Any, leaves: Sequence[Any]) -> str | None:
    if not isinstance(array, np.ndarray):
        return "it belongs to another library"
    if not array.flags.writeable:
        return "it is read-only"
    if sum(isinstance(x, np.ndarray) and np.shares_memory(x, array) for x in leaves) > 1:
        return "it shares memory with another argument"
    return None


def _refusal(subject: str, array: Any, obstacle: str) -> TracingError:
    return TracingError(
        f"{user_line()}: {subject} assigns to an argument, and the caller's "
        f"{type(array).__name__} would not change: {obstacle}. Make a new tensor, as in x = x + 1 "
        "or x = x.at[i].set(v), and return it."
    )
