"""Assignment to a tensor's items, which also reaches the tensors that it is a view of.

A slice or a transpose is a value of its own, and remembers how it was taken from its base. So
`x[i][j] = v` can repeat the assignment in `x`: it takes `x[i]` again, changes it, and puts it back.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import (
    Combine,
    Operand,
    Tensor,
    View,
    lock_of,
    note_set_items,
    origin_of,
    rebind,
    view_of,
)
from abstract_api.errors import DonatedError


class Axes(NamedTuple):
    """In place of a key: the order of axes that a transpose took."""

    order: Sequence[int]


def live_chain(view: View | None) -> list[View]:
    """The chain of views, from the inside, as far as the outermost base that is still alive."""
    chain = []
    while view is not None:
        chain.append(view)
        view = view[2]
    while chain and chain[-1][0]() is None:
        chain.pop()
    return chain


def bases_of(x: Tensor) -> list[Tensor]:
    """The other tensors that an assignment to the items of `x` would change."""
    return [base for view in live_chain(view_of(x)) if (base := view[0]()) is not None]


def assign(x: Tensor, key: Any, value: Operand) -> None:
    """`x[key] = value`."""
    chain = live_chain(view_of(x))
    combine, operand = None, value
    if chain:
        # For `x[key] += other`, add to the base's own items, which may have changed since `x`.
        origin = origin_of(value)
        if origin and origin.update and origin.source() is x and origin.key is key:
            combine, operand = origin.update
        # The key and the operand may be among the tensors that are about to change.
        key, operand = snapshot(key), snapshot(operand)
    note_set_items(x)
    with lock_of(x):
        rebind(x, x.at[key].set(value).handle)
    for count, view in enumerate(chain, 1):
        if (base := view[0]()) is not None:
            path = [how for _, how, _, _ in reversed(chain[:count])]
            note_set_items(base)
            try:
                with lock_of(base):
                    rebind(base, _assigned(base, path, key, combine, operand).handle)
            except DonatedError:
                pass  # A donated base has no value that could change.


def snapshot(value: Any) -> Any:
    """A key or an operand, in which each tensor is a new name for its present value."""
    if type(value) is tuple:
        return tuple(map(snapshot, value))
    return value.__copy__() if isinstance(value, Tensor) else value


def _assigned(
    base: Tensor, path: Sequence[Any], key: Any, combine: Combine | None, value: Operand
) -> Tensor:
    parts = [base]
    for how in path:
        is_key = type(how) is not Axes
        parts.append(parts[-1][how] if is_key else xp.permute_dims(parts[-1], how.order))
    value = combine(parts[-1][key], value) if combine else value
    # Each part is dropped once it is used, as a view of `base` would force a copy of it.
    changed = parts.pop().at[key].set(value)
    for how in reversed(path):
        if type(how) is Axes:
            order = [axis % len(how.order) for axis in how.order]
            changed = xp.permute_dims(changed, sorted(range(len(order)), key=order.__getitem__))
            parts.pop()
        else:
            changed = parts.pop().at[how].set(changed)
    return changed


@contextmanager
def locking(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Hold the locks of all these, which every thread takes in the same order."""
    held = []
    try:
        for lock in sorted(map(lock_of, tensors), key=id):
            lock.acquire()
            held.append(lock)
        yield
    finally:
        for lock in held:
            lock.release()
