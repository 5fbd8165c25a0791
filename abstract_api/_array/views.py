"""Assignment to a tensor's items, which also reaches the tensors that it was cut from.

A slice or a transpose is a value of its own, and remembers how it was cut. `x[i][j] = v` then makes
the same assignment in `x`: it cuts the part again, changes it, and puts it back.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from abstract_api._array import namespace as xp
from abstract_api._support.locks import new_lock
from abstract_api.errors import DonatedError

if TYPE_CHECKING:
    from _thread import RLock

    from abstract_api._array.tensor import Operand, Tensor
    from abstract_api._core.interfaces import AbstractTensorHandle

Cut: TypeAlias = "tuple[weakref.ref[Tensor], Any, Cut | None, int]"
"""The base, its key or `Axes`, the base's own cut, and how many cuts that makes in all.

A slice keeps no base alive. It keeps the whole chain, as `x[i]` is gone when `x[i][j][k]` is set.
"""
Combine: TypeAlias = "Callable[[Any, Any], Tensor]"
_FIRST_PRUNING = 8
_making_lock = new_lock()


class Axes(NamedTuple):
    """In place of a key: the order of axes that a transpose took."""

    order: Sequence[int]


class Origin(NamedTuple):
    """How a tensor came by `handle`: as `source[key]`, and then perhaps one in-place operator."""

    source: weakref.ref[Tensor]
    key: Any
    handle: AbstractTensorHandle
    update: tuple[Combine, Operand] | None = None


def cut_from(base: Tensor, how: Any, part: Tensor) -> Tensor:
    """`part`, which now remembers that it is `base[how]`, or a transpose of `base`."""
    outer = base._cut
    if outer is None:
        part._cut = weakref.ref(base), how, None, 1
        return part
    depth = outer[3]
    if depth >= _FIRST_PRUNING and not depth & (depth - 1):  # Or `x = x[1:]` would add up.
        cuts, outer, depth = _reaching(outer), None, 0
        for depth, cut in enumerate(reversed(cuts), 1):
            outer = cut[0], cut[1], outer, depth
    part._cut = weakref.ref(base), how, outer, depth + 1
    return part


def _reaching(cut: Cut | None) -> list[Cut]:
    """The chain of cuts, from the inside, as far as the outermost base that is still alive."""
    cuts = []
    while cut is not None:
        cuts.append(cut)
        cut = cut[2]
    while cuts and cuts[-1][0]() is None:
        cuts.pop()
    return cuts


def bases_of(x: Tensor) -> list[Tensor]:
    """The other tensors that an assignment to the items of `x` would change."""
    return [base for cut in _reaching(x._cut) if (base := cut[0]()) is not None]


def update(x: Tensor, combine: Combine, other: Operand) -> None:
    """`x += other`, or its like."""
    with lock_of(x):
        origin, operand = _origin_of(x), _as_now(other)
        x._rebind(x._combined(combine, other).handle)
        if origin and not origin.update:
            x._origin = origin._replace(handle=x.handle, update=(combine, operand))


def _origin_of(value: Any) -> Origin | None:
    origin = getattr(value, "_origin", None) if isinstance(value, xp.Tensor) else None
    return origin if origin and origin.handle is value.handle else None


def assign(x: Tensor, key: Any, value: Operand) -> None:
    """`x[key] = value`."""
    cuts = _reaching(x._cut)
    combine, operand = None, value
    if cuts:
        # In `x[key] += other` a base gets the operator, since it may have changed and `x` has not.
        origin = _origin_of(value)
        if origin and origin.update and origin.source() is x and origin.key is key:
            combine, operand = origin.update
        # They may be among the tensors that are about to change.
        key, operand = _as_now(key), _as_now(operand)
    x._has_set_items = True
    with lock_of(x):
        x._rebind(x.at[key].set(value).handle)
    for count, cut in enumerate(cuts, 1):
        if (base := cut[0]()) is not None:
            way = [how for _, how, _, _ in reversed(cuts[:count])]
            base._has_set_items = True
            try:
                with lock_of(base):
                    base._rebind(_assigned(base, way, key, combine, operand).handle)
            except DonatedError:
                pass  # It has no value that could change.


def _as_now(value: Any) -> Any:
    """A key or an operand, in which each tensor is a new name for its present value."""
    if type(value) is tuple:
        return tuple(map(_as_now, value))
    return value.__copy__() if isinstance(value, xp.Tensor) else value


def _assigned(
    base: Tensor, way: Sequence[Any], key: Any, combine: Combine | None, value: Operand
) -> Tensor:
    parts = [base]
    for how in way:
        is_key = type(how) is not Axes
        parts.append(parts[-1][how] if is_key else xp.permute_dims(parts[-1], how.order))
    value = combine(parts[-1][key], value) if combine else value
    # Each part is dropped once it is used, as a view of `base` would force a copy of it.
    changed = parts.pop().at[key].set(value)
    for how in reversed(way):
        if type(how) is Axes:
            order = [axis % len(how.order) for axis in how.order]
            changed = xp.permute_dims(changed, sorted(range(len(order)), key=order.__getitem__))
            parts.pop()
        else:
            changed = parts.pop().at[how].set(changed)
    return changed


def lock_of(x: Tensor) -> RLock:
    """What a thread holds from reading the value of `x` until it has assigned the next."""
    if not hasattr(x, "_lock"):
        with _making_lock:
            if not hasattr(x, "_lock"):
                x._lock = new_lock()
    return x._lock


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
