"""What the loops share: the carry, a tree whose structure, shapes and dtypes stay the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from abstract_api._array.define.rules import Lanes
from abstract_api._array.tensor import Tensor
from abstract_api._core.host import host_array
from abstract_api._core.interfaces import AbstractContext, AbstractFunction
from abstract_api._core.specs import TensorSpec
from abstract_api._transforms.base.devices import SPANNING
from abstract_api._transforms.base.higher_order import Tensors
from abstract_api._transforms.base.leaves import on_device
from abstract_api._transforms.control.subgraphs import (
    Subgraph,
    Subgraphs,
    adapted,
    check_agreement,
    check_devices,
    numeric_leaves,
    spec_of_leaf,
)


class Carry:
    """The initial carry of the loop `name`. A Python number takes the dtype of its successor."""

    def __init__(self, name: str, init: Any, called: str = "the carries") -> None:
        self.name, self.init, self._called = name, init, called
        self.leaves, self.structure = numeric_leaves(f"{name}: the carry", init)
        self._given = self.leaves
        self._changes = 0

    @property
    def specs(self) -> list[TensorSpec]:
        return list(map(spec_of_leaf, self.leaves))

    def tensors(self, device: AbstractContext) -> list[Tensor]:
        """The leaves, as tensors on `device`."""
        return [on_device(leaf, device) for leaf in self.leaves]

    def step(self, body: Callable[[Any], tuple[Any, Any]], values: Tensors, traced: bool) -> Any:
        """The leaves of the next carry and what else `body` gives, or None to start again.

        None means that a Python number in the initial carry has just taken its successor's dtype.
        A step that was not `traced` is kept anyway, unless the old dtype had rounded the number.
        """
        result, rest = body(self.structure.unflatten(values))
        leaves, structure = numeric_leaves(f"{self.name}: the carry", result)
        if structure == self.structure:
            leaves = list(map(adapted, leaves, self.leaves))
            # A dtype spreads by one leaf at each try, unless the body keeps changing it.
            if self._changes <= len(leaves):
                pairs = zip(self._given, leaves, strict=True)
                before, self.leaves = self.specs, [adapted(*pair) for pair in pairs]
                if before != self.specs:
                    self._changes += 1
                    if traced or any(map(_is_rounded, self._given)):
                        return None
        check_agreement(
            f"{self.name}: {self._called}",
            ("the body gets", self.leaves, self.structure),
            ("returns", leaves, structure),
        )
        return leaves, rest

    def trace(
        self, subgraphs: Subgraphs, body: Callable[..., Any], xs: Sequence[Any] = ()
    ) -> tuple[Subgraph, list[Any], Any]:
        """`step` in a subgraph, where `body` also gets a list with a row of each of `xs`."""
        count = len(self.leaves)
        while True:
            with subgraphs.trace(self.leaves, xs) as (subgraph, given):
                found = self.step(lambda carry: body(carry, given[count:]), given[:count], True)
            if found is None or (subgraph.spans_devices and self._follow_devices(given, found[0])):
                continue
            return subgraph, found[0], found[1]

    def _follow_devices(self, given: Tensors, successors: Sequence[Any]) -> bool:
        """Put each number or array where its successor is. Returns whether that moved any."""
        moved = {
            i: on_device(self.leaves[i], y.device)
            for i, y in enumerate(successors)
            if isinstance(y, Tensor)
            and y.device is not given[i].device
            and not isinstance(self.leaves[i], Tensor)
        }
        if moved:
            self._given = self.leaves = [moved.get(i, x) for i, x in enumerate(self.leaves)]
        return bool(moved)

    def check_devices(self, body: AbstractFunction) -> None:
        """Raise if the finished `body` leaves a part of the carry on another device."""
        if spanned := SPANNING.get(body):
            check_devices(
                f"{self.name}: {self._called}",
                ("the body gets", spanned.inputs[: len(self.leaves)]),
                ("returns", spanned.outputs),
            )


def _is_rounded(leaf: object) -> bool:
    return isinstance(leaf, float | complex) and host_array(leaf).item() != leaf


def spread_carry(lanes: Lanes, needed: Sequence[bool]) -> Lanes:
    """`lanes`, with a batch axis on each `needed` carry: those that the body makes batched."""
    count = len(needed)
    carry = [lanes.spread(i) if needed[i] else lanes.inputs[i] for i in range(count)]
    return lanes._replace(
        inputs=[*carry, *lanes.inputs[count:]], batched=[*needed, *lanes.batched[count:]]
    )
