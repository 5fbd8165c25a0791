"""Eager writes that take over the array of their input, where a copy would otherwise be made.

A handle's value never changes, and no write can know whether its input is read again. So a write
saves the elements that it replaces, and leaves the old handle an `_Undo` in place of its array.
That handle usually dies unread. If it lives on, the undos of later writes form a chain from it,
which a copy ends before it costs more memory, or more time to follow, than the array does.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from abstract_api._array.conversion import COPY
from abstract_api._array.index.gathering import GATHER, SCATTER, SCATTER_ADD, SCATTER_MAX
from abstract_api._array.index.slicing import SLICE, UPDATE_SLICE
from abstract_api._core.op_record import NO_ATTRS, Signature
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.buffers import Buffers
from abstract_api._dispatch.immediate import ImmediateContext, ImmediateTensorHandle, Kernel
from abstract_api._dispatch.laziness import evaluating
from abstract_api._support.locks import new_lock
from abstract_api._support.references import count_references

_QUICK_COPY_BYTES = 16 * 1024
"""Below this size, copying an array costs no more than avoiding the copy."""

_LEAST_LOAN_COST = 1 << 20
"""The chain of undos for a donated array may cost this much, even if the array is smaller."""

_WRITES = frozenset([UPDATE_SLICE, SCATTER, SCATTER_ADD, SCATTER_MAX])
_SLOT = vars(ImmediateTensorHandle)["native"]
_newer_of = operator.attrgetter("newer")
_lock = new_lock()
# The undo that leads to a handle holds it, so its id is not reused while the entry lasts.
_leading_to: WeakValueDictionary[int, _Undo] = WeakValueDictionary()


def _size(spec: TensorSpec) -> int:
    return int(math.prod(spec.shape) * spec.dtype.numpy.itemsize)


def _is_small_part(part: TensorSpec, whole: TensorSpec) -> bool:
    return _size(whole) >= max(_QUICK_COPY_BYTES, 2 * _size(part))


def _copier(context: ImmediateContext, spec: TensorSpec) -> Kernel | None:
    return context.kernel(COPY.resolve((spec,), NO_ATTRS))


def unpinning(context: ImmediateContext, signature: Signature, kernel: Kernel) -> Kernel:
    """`kernel`, made to copy if it takes a small slice, whose view would make a write copy all."""
    if signature.op is not SLICE or context.buffers is None:
        return kernel
    (whole,), (part,) = signature.inputs, signature.outputs
    if _size(part) >= _QUICK_COPY_BYTES or not _is_small_part(part, whole):
        return kernel
    copy = _copier(context, part)
    return kernel if copy is None else lambda x: copy(kernel(x))


class Overwrite(NamedTuple):
    """One use of `update_slice` or a scatter, done in place."""

    context: ImmediateContext
    buffers: Buffers
    signature: Signature
    part: TensorSpec
    """The elements that are selected."""
    read: Kernel
    """Gets the array and the indices, and gives a copy of the selected elements."""
    write: Kernel
    index_copiers: Sequence[Any]
    most_cost: int
    """That of the longest chain of undos."""

    @staticmethod
    def plan(
        context: ImmediateContext, signature: Signature, *, however_small: bool = False
    ) -> Overwrite | None:
        """None if this is no write, or if it is as quick to copy."""
        buffers = context.buffers
        if signature.op not in _WRITES or buffers is None:
            return None
        whole, _, *indices = signature.inputs
        size = _size(whole)
        if (size < _QUICK_COPY_BYTES and not however_small) or context.is_overridden(signature):
            return None
        reading = (GATHER if indices else SLICE).resolve((whole, *indices), signature.attrs)
        (part,) = reading.outputs
        if 2 * _size(part) > size:
            return None
        select, write = context.kernel(reading), buffers.in_place(signature)
        copy, copiers = _copier(context, part), [_copier(context, spec) for spec in indices]
        if select is None or write is None or copy is None or None in copiers:
            return None
        read = select if indices else lambda x: copy(select(x))
        most_cost = max(size, _LEAST_LOAN_COST) if however_small else size
        write = context.guard(evaluating(context.evaluate, write, multiple=False))
        return Overwrite(context, buffers, signature, part, read, write, copiers, most_cost)

    def attempt(self, target: Any, updates: Any, *indices: Any) -> ImmediateTensorHandle | None:
        """A handle for the array of `target`, written. None if something else can see it."""
        with _lock:
            earlier = _leading_to.get(id(target))
            cost = max(_size(self.part), _QUICK_COPY_BYTES) + (earlier.cost if earlier else 0)
            if earlier and cost > self.most_cost:
                return None
            target.native  # noqa: B018 - rebuilds it, if an earlier write took it
            # From here other threads wait to read it, so its references can only become fewer.
            target.__class__ = twin = _superseded(target.__class__)
            if not _holds_alone(target, self.buffers):
                _reinstate(target)
                return None
            array = _SLOT.__get__(target)
            # An index may be borrowed from an owner who changes it later.
            kept = [copy(index) for copy, index in zip(self.index_copiers, indices, strict=True)]
            newer = self.context.wrap(array, target.spec)
            # The undo comes first, so that the old value survives however the write ends.
            undo = _leading_to[id(newer)] = _Undo(self, newer, self.read(array, *kept), kept, cost)
            if target.__class__ is not twin:  # A signal handler has read it, and may keep a view.
                return None
            _SLOT.__set__(target, undo)
            self.write(array, updates, *kept)
            return newer


def _holds_alone(handle: Any, buffers: Buffers) -> bool:
    array_of = _SLOT.__get__
    return count_references(array_of, handle) == 1 and buffers.is_exclusive(array_of(handle))


@dataclass(eq=False)
class _Undo:
    """An old value: a newer one, and the elements that a write replaced in it."""

    overwrite: Overwrite
    newer: Any
    saved: Any
    indices: Sequence[Any]
    cost: int
    """That of the chain up to here, as the bytes that could be copied for it."""

    def rebuild(self) -> Any:
        chain = [self]
        while type(_SLOT.__get__(chain[-1].newer)) is _Undo:
            chain.append(_SLOT.__get__(chain[-1].newer))
        # If all the newer values have died, their array can simply be handed back.
        have_died = all(count_references(_newer_of, undo) == 1 for undo in chain)
        is_ours = have_died and _holds_alone(chain[-1].newer, self.overwrite.buffers)
        array = _SLOT.__get__(chain[-1].newer)
        for undo in reversed(chain):
            array, is_ours = undo.applied_to(array, is_ours), True
        return array

    def applied_to(self, array: Any, in_place: bool) -> Any:
        context, buffers, done, part = self.overwrite[:4]
        whole, _, *indices = done.inputs
        op = SCATTER if indices else UPDATE_SLICE
        signature = op.resolve((whole, part, *indices), done.attrs)
        kernel = (in_place and buffers.in_place(signature)) or context.kernel(signature)
        assert kernel is not None
        return context.guard(evaluating(context.evaluate, kernel, multiple=False))(
            array, self.saved, *self.indices
        )


def _reinstate(handle: Any) -> Any:
    """Make a superseded handle an ordinary one again, and give its array."""
    with _lock:
        if type(_SLOT.__get__(handle)) is _Undo:
            _SLOT.__set__(handle, _SLOT.__get__(handle).rebuild())
        handle.__class__ = getattr(handle, "_ordinary", type(handle))
        return _SLOT.__get__(handle)


@functools.cache
def _superseded(ordinary: type[ImmediateTensorHandle]) -> type:
    """A twin of a handle class, with `native` a property. Other handles keep their quick slot."""
    members = {"__slots__": (), "native": property(_reinstate), "_ordinary": ordinary}
    twin: Any = type(ordinary.__name__, (ordinary,), members)
    twin.kind = ordinary.kind
    return twin  # type: ignore[no-any-return]
