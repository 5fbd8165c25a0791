"""Adding up the gradients of several batches, to step as for one large batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._support.public_paths import pickled
from abstract_api._transforms.control.cond import cond, readable
from abstract_api.errors import ArgumentError
from abstract_api.nn._modules.slices import named_slices, with_slices
from abstract_api.optim._arguments import checked_steps
from abstract_api.optim._clipping import clip_by_global_norm
from abstract_api.optim._optimizer import (
    Optimizer,
    State,
    by_name,
    checked_gradient,
    gradients_for,
    with_values,
)

_T = TypeVar("_T")


@pickled
class Accumulated(NamedTuple):
    inner: State
    seen: Tensor
    sums: dict[str, Tensor]


@dataclass(frozen=True)
class Accumulator:
    """`optimizer`, stepping once in `every` updates, by the mean of their gradients.

    The sums are in float32 or wider. With a `max_norm`, the mean is clipped to that global norm.
    """

    optimizer: Optimizer
    every: int
    max_norm: float | None = None

    def __post_init__(self) -> None:
        checked_steps("Accumulator", "every", self.every)

    def init(self, params: Any) -> Accumulated:
        """The state before the first update. Its field `inner` is that of the optimiser."""
        inner = self.optimizer.init(params)
        sums = tree.map(xp.zeros_like, by_name("init", params))
        return Accumulated(inner, xp.zeros_like(inner.step), sums)

    def update(
        self,
        grads: Any,
        state: Accumulated,
        params: _T,
        *,
        learning_rate: float | Tensor | None = None,
    ) -> tuple[_T, Accumulated]:
        """The parameters, which mostly stay as they are, and the next state."""
        if not isinstance(state, Accumulated):
            raise ArgumentError(
                f"optim.Accumulator: takes a state from its init, not a {type(state).__name__}"
            )
        given = dict(
            zip(tree.names(params), gradients_for(grads, tree.structure(params)), strict=True)
        )
        sums = with_slices(dict(state.sums), named_slices(params))
        for name in by_name("update", params):
            if name not in sums:
                raise ArgumentError(
                    f"optim.Accumulator: the state has no sum for {name!r}. Call init again after "
                    "unfreezing or adding parameters."
                )
            if given[name] is None:
                raise ArgumentError(
                    f"optim.Accumulator: the gradient of {name!r} is None. Give zeros, or to leave "
                    "the parameter as it is, freeze it."
                )
            sums[name] = sums[name] + checked_gradient(name, given[name], sums[name])

        def step() -> tuple[_T, Accumulated]:
            mean = with_values(params, {name: x / self.every for name, x in sums.items()}, False)
            mean = mean if self.max_norm is None else clip_by_global_norm(mean, self.max_norm)
            stepped, inner = self.optimizer.update(
                mean, state.inner, params, learning_rate=learning_rate
            )
            return stepped, Accumulated(
                inner, xp.zeros_like(state.seen), tree.map(xp.zeros_like, sums)
            )

        def wait() -> tuple[_T, Accumulated]:
            return params, Accumulated(state.inner, state.seen + 1, sums)

        is_due = state.seen + 1 >= self.every
        known = readable(is_due)
        return cond(is_due, step, wait) if known is None else step() if known else wait()
