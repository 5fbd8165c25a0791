"""Donation: taking a tensor's value away from it, so that a jitted call can reuse its memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from abstract_api._array.tensor import Tensor, store_handle, stored_handle
from abstract_api._core.consuming import Loan, running
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.immediate import ImmediateContext, ImmediateTensorHandle, Kernel
from abstract_api._transforms.base.leaves import function_name, positions_of
from abstract_api._transforms.base.naming import argument_names
from abstract_api._transforms.jit.signals import hold_signals
from abstract_api.errors import DonatedError

if TYPE_CHECKING:
    from optree import PyTreeSpec


class DonatedHandle(ImmediateTensorHandle):
    """What a donated tensor names. It has a shape and a dtype, and any other use raises."""

    __slots__ = ("_receiver",)

    def __init__(self, context: ImmediateContext, spec: TensorSpec, receiver: str) -> None:
        self.context = context
        self.spec = spec
        self._receiver = receiver

    @property
    def native(self) -> Any:
        return self.value("use")

    def value(self, purpose: str, *, export: bool = False) -> NoReturn:
        raise DonatedError(
            f"this is {self.describe()}, and has no value any more. Use what the call returned, "
            "or pass ab.asarray(x, copy=True), or leave the argument out of donate_argnums."
        )

    def describe(self) -> str:
        return f"a {self.spec} that was donated to {self._receiver}"


class _Donation(Loan):
    """The input list of a call that donates. `Loan` describes how compiled code uses it."""

    __slots__ = ("donated", "found", "inputs", "is_committed")
    inputs: Sequence[Tensor]
    donated: Sequence[tuple[int, DonatedHandle]]
    found: dict[int, Any] | None
    is_committed: bool

    def commit(self) -> None:
        hold_signals()
        inputs = self.inputs
        for position, handle in self.donated:
            store_handle(inputs[position], handle)
        self.is_committed, self.found = True, {}

    def give_back(self) -> None:
        for position, handle in self.donated:
            store_handle(self.inputs[position], handle.context.wrap(self[position], handle.spec))

    def handles(self) -> dict[int, Any]:
        if self.found is None:
            handles: list[Any] = [
                stored_handle(self.inputs[position]) for position, _ in self.donated
            ]
            self.found = {id(handle.native): handle for handle in handles}
        return self.found


def run_donating(
    run: Kernel,
    arrays: list[Any],
    inputs: Sequence[Tensor],
    donated: Sequence[tuple[int, DonatedHandle]],
) -> Any:
    """`run(arrays)`. Each input in `donated`, by position, is then left with the handle beside it.

    If `run` raises before it commits the donation, the inputs keep their values.
    """
    donation = _Donation(arrays)
    arrays.clear()
    donation.inputs, donation.donated = inputs, donated
    donation.found, donation.is_committed = None, False
    outer = running.loan
    try:
        running.loan = donation
        results = run(donation)
        if not donation.is_committed:
            donation.commit()
        return results
    finally:
        running.loan, donation.found = outer, None


def donated_leaves(
    f: Callable[..., Any], numbers: Sequence[int], structure: PyTreeSpec
) -> list[bool]:
    """For each leaf of `(args, kwargs)`, whether it lies in one of these arguments of `f`."""
    if not numbers:
        return [False] * structure.num_leaves
    positional, named = structure.children()
    count = positional.num_children
    names = argument_names(f, max(numbers) + 1) if max(numbers) >= count else []
    by_keyword = [n for n in numbers if n >= count and names[n] in named.entries()]
    by_position = [n for n in numbers if n not in by_keyword]
    chosen = {
        *positions_of(f"jit of {function_name(f)}", "donate_argnums", by_position, count),
        *(names[n] for n in by_keyword),
    }
    return [
        place in chosen
        for group in (positional, named)
        for place, part in zip(group.entries(), group.children(), strict=True)
        for _ in range(part.num_leaves)
    ]
