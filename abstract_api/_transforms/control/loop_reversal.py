"""The gradient of a traced `while_loop`, whose number of steps is known only when it runs.

A graph cannot keep the carry of every step. It keeps a stack of checkpoints, and computes the steps
between them again, as in Griewank's binomial checkpointing. A loop no longer than the stack is run
twice, and one of a million steps about eight times.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.interfaces import AbstractFunction
from abstract_api._transforms.autodiff.half_precision import all_widened
from abstract_api._transforms.autodiff.maybe_zero import added, always_carried, filled
from abstract_api._transforms.base.dependencies import leading_to, reached_by
from abstract_api._transforms.base.higher_order import AnyDerivatives, Pullback, Tensors
from abstract_api._transforms.control.cond import cond
from abstract_api._transforms.control.define import inline
from abstract_api._transforms.control.subgraph_rules import (
    always_has_cotangent,
    present,
    vjp_of,
    without_effects,
)

_CHECKPOINTS = 32


class _Sweep(NamedTuple):
    """The carry of the backward pass."""

    end: Tensor
    """How many steps are still to be reversed."""
    top: Tensor
    positions: Tensor
    """The step before which each checkpoint was taken. Those up to `top` are in use."""
    checkpoints: Tensors
    cotangents: Any
    """Of the loop's carry, and the totals for its constants."""


@dataclass
class LoopReversal:
    """One use of the op. `loop` is `while_loop` itself."""

    loop: Callable[..., Any]
    inputs: Tensors
    wanted: Sequence[bool]
    dependencies: Sequence[int]
    condition: AbstractFunction
    body: AbstractFunction

    def __post_init__(self) -> None:
        count = len(self.body.output_specs)
        self.init, self.constants = list(self.inputs[:count]), list(self.inputs[count:])

    def value_and_pullback(self) -> tuple[Tensors, Pullback]:
        steps, outputs = self.loop(
            lambda state: inline(*state[1], *self.constants, function=self.condition)[0],
            lambda state: (state[0] + 1, inline(*state[1], *self.constants, function=self.body)),
            (0, self.init),
        )
        return outputs, functools.partial(self._pullback, steps)

    def _pullback(self, steps: Tensor, cotangents: AnyDerivatives) -> AnyDerivatives:
        count, constants = len(self.init), self.constants
        varies = [*reached_by(self.dependencies, self.wanted), *self.wanted[count:]]
        needed = leading_to(self.dependencies, present(cotangents), varies)
        carried, shared = needed[:count], needed[count:]
        sure = always_carried(cotangents, lambda sure: always_has_cotangent(self.body, sure))
        unsure = [False] * len(constants)  # The body may never run.

        def reverse_step(carry: Tensors, state: Any) -> Any:
            found = vjp_of(self.body, [*carry, *constants], state[0], needed)
            pairs = zip(state[1], filled(found[count:], constants, shared, unsure), strict=True)
            totals = [None if g is None else added(total, g) for total, g in pairs]
            return all_widened(filled(found[:count], carry, carried, sure)), totals

        start = (
            all_widened(filled(cotangents, self.init, carried, sure)),
            all_widened(filled([None] * len(constants), constants, shared, unsure)),
        )
        stack = [xp.broadcast_to(x, (_CHECKPOINTS + 1, *x.shape)) for x in self.init]
        positions = xp.zeros(_CHECKPOINTS + 1, dtype=dt.int64, device=steps.device)
        sweep = _Sweep(steps, xp.zeros_like(steps), positions, stack, start)
        sweep = self.loop(lambda s: s.end > 0, functools.partial(self._turn, reverse_step), sweep)
        return [*sweep.cotangents[0], *sweep.cotangents[1]]

    def _turn(self, reverse_step: Callable[..., Any], sweep: _Sweep) -> _Sweep:
        """Reverse the last step if the top checkpoint is just before it, and else push another."""
        end, top, positions, checkpoints, cotangents = sweep
        carry, position = (
            [stack[top.to_device(stack.device)] for stack in checkpoints],
            positions[top],
        )
        gap, free = end - 1 - position, _CHECKPOINTS - 1 - top
        is_there = gap == 0
        cotangents = cond(is_there, reverse_step, lambda _, same: same, carry, cotangents)
        # With one place left this goes the whole gap, and with places to spare, one step.
        stride = xp.where(gap <= free, xp.minimum(gap, 1), (3 * gap + free + 1) // (free + 2))
        body = without_effects(self.body)
        carry = self.loop(
            lambda state: state[0] > 0,
            lambda state: (state[0] - 1, inline(*state[1], *self.constants, function=body)),
            (stride, carry),
        )[1]
        # The slot above the top of the stack is unused, so it is written without a test.
        above, pairs = top + 1, zip(checkpoints, carry, strict=True)
        return _Sweep(
            xp.where(is_there, end - 1, end),
            xp.where(is_there, top - 1, above),
            positions.at[above].set(position + stride),
            [stack.at[above.to_device(x.device)].set(x) for stack, x in pairs],
            cotangents,
        )
