"""Values that a tape does not keep, because they can be had again, such as gathered weights.

Unlike `remat`, this runs none of the ops that use them a second time. Only what follows from the
values alone and costs little, such as a transpose or a cast, is dropped and redone with them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from abstract_api._array.define.rules import is_linear
from abstract_api._core.attributes import Attrs
from abstract_api._core.interfaces import AbstractTensorHandle, Handles
from abstract_api._core.op_record import Effect, OpRecord, Signature
from abstract_api._dispatch.scope import dispatch


class _Derived(NamedTuple):
    op: OpRecord
    inputs: tuple[int, ...]
    attrs: Attrs


class Transients:
    """Some values, numbered from 0, and after them those that were derived from them."""

    def __init__(self, values: Handles, again: Callable[[], Handles]) -> None:
        self._again = again
        self._derived: dict[int, _Derived] = {}
        self._count = len(values)
        # Each entry holds its handle, so that the id cannot be reused.
        self._known = {id(handle): (i, handle) for i, handle in enumerate(values)}

    def number_of(self, handle: AbstractTensorHandle) -> int | None:
        """The number of a transient value, or None for any other."""
        return self._known.get(id(handle), (None,))[0]

    def note(self, op: OpRecord, inputs: Handles, attrs: Attrs, outputs: Handles) -> None:
        """If an op that has just run is cheap and read only transients, make its result one."""
        if not inputs or len(outputs) != 1 or not all(id(x) in self._known for x in inputs):
            return
        is_cheap = (is_linear(op) or op.elementwise) and op.effect is not Effect.ORDERED
        if is_cheap and id(outputs[0]) not in self._known:
            numbers = tuple(self._known[id(x)][0] for x in inputs)
            self._derived[self._count] = _Derived(op, numbers, attrs)
            self._known[id(outputs[0])] = self._count, outputs[0]
            self._count += 1

    def drop(self) -> None:
        """Let go of the values."""
        self._known.clear()

    def restored(
        self, number: int, at_hand: dict[int, AbstractTensorHandle]
    ) -> AbstractTensorHandle:
        """A value, made again unless it is `at_hand`. What is made is added there."""
        if not at_hand:
            at_hand.update(enumerate(self._again()))
        if number not in at_hand:
            op, inputs, attrs = self._derived[number]
            (at_hand[number],) = dispatch(
                op, tuple(self.restored(i, at_hand) for i in inputs), attrs
            )
        return at_hand[number]


class UseOfTransients:
    """What an op's vjp needs, with a number in place of each value that was dropped."""

    def __init__(
        self,
        transients: Transients,
        signature: Signature,
        values: Sequence[AbstractTensorHandle | int],
        wanted: list[bool],
    ) -> None:
        self.transients, self.signature = transients, signature
        self.values, self.wanted = values, wanted


class Restorer:
    """Restores values in one backward pass. It holds those of one `Transients` at a time."""

    def __init__(self) -> None:
        self._source: Transients | None = None
        self._at_hand: dict[int, AbstractTensorHandle] = {}

    def __call__(
        self, use: UseOfTransients
    ) -> tuple[Signature, list[AbstractTensorHandle], list[bool]]:
        if use.transients is not self._source:
            self._source, self._at_hand = use.transients, {}
        restored, at_hand = use.transients.restored, self._at_hand
        values = [restored(x, at_hand) if isinstance(x, int) else x for x in use.values]
        return use.signature, values, use.wanted
