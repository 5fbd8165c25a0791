"""Donation: taking a tensor's value away from it, so that a jitted call can reuse its memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.immediate import ImmediateContext, ImmediateTensorHandle
from abstract_api._transforms.leaves import positions_of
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


def donated_leaves(name: str, numbers: Sequence[int], structure: PyTreeSpec) -> list[bool]:
    """For each leaf of `(args, kwargs)`, whether it lies in one of these positional arguments."""
    positional, named = structure.children()
    arguments = positional.children()
    chosen = positions_of(f"jit of {name}", "donate_argnums", numbers, len(arguments))
    flags = [i in chosen for i, part in enumerate(arguments) for _ in range(part.num_leaves)]
    return flags + [False] * named.num_leaves
