"""Averages over steps: of gradients, to accumulate a larger batch, and of the weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.op import (
    device_of,
    tensor_of,
)
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._support.public_paths import pickled
from abstract_api._transforms.control.cond import cond, readable
from abstract_api.errors import (
    ArgumentError,
)
from abstract_api.optim._arguments import checked_number, checked_steps
from abstract_api.optim._clipping import clip_by_global_norm
from abstract_api.optim._leaves import trained
from abstract_api.optim._optimizer import (
    Optimizer,
    State,
    checked_gradient,
    gradients_for,
    unique_names,
)

_T = TypeVar("_T")


@pickled
class Accumulated(NamedTuple):
    inner: State
    seen: Tensor
    sums: dict[str, Tensor]


def _by_name(name: str, params: Any) -> dict[str, Tensor]:
    names = unique_names(params)
    return {names[i]: widened(x) for i, x in trained(name, params).items()}


def _with_values(params: _T, values: Mapping[str, Tensor], keeps_dtype: bool) -> _T:
    leaves, structure = tree.flatten(params)
    for i, name in enumerate(tree.names(params)):
        if name in values:
            leaves[i] = (
                xp.astype(values[name], tensor_of(leaves[i]).dtype) if keeps_dtype else values[name]
            )
    return tree.unflatten(structure, leaves)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Accumulator:
    """`optimizer`, which steps at `every` few updates, by the mean of their gradients.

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
        sums = tree.map(xp.zeros_like, _by_name("init", params))
        return Accumulated(inner, xp.zeros_like(inner.step), sums)

    def update(self, grads: Any, state: Accumulated, params: _T) -> tuple[_T, Accumulated]:
        """The parameters, which mostly stay as they are, and the next state."""
        if not isinstance(state, Accumulated):
            raise ArgumentError(
                f"optim.Accumulator: takes a state from its init, not a {type(state).__name__}"
            )
        given = dict(
            zip(tree.names(params), gradients_for(grads, tree.structure(params)), strict=True)
        )
        sums = {
            name: total
            if given[name] is None
            else total + checked_gradient(name, given[name], total)
            for name, total in state.sums.items()
        }

        def step() -> tuple[_T, Accumulated]:
            mean = _with_values(params, {name: x / self.every for name, x in sums.items()}, False)
            mean = mean if self.max_norm is None else clip_by_global_norm(mean, self.max_norm)
            stepped, inner = self.optimizer.update(mean, state.inner, params)
            return stepped, Accumulated(
                inner, xp.zeros_like(state.seen), tree.map(xp.zeros_like, sums)
            )

        def wait() -> tuple[_T, Accumulated]:
            return params, Accumulated(state.inner, state.seen + 1, sums)

        is_due = state.seen + 1 >= self.every
        known = readable(is_due)
        return cond(is_due, step, wait) if known is None else step() if known else wait()


@dataclass(frozen=True)
class WeightAverage:
    """An average of the trainable parameters, kept in float32 or wider.

    It starts as those of the first update. It then moves by `1 - decay` towards each, or with no
    `decay` weighs all alike, as torch's `AveragedModel` does.
    """

    decay: float | None = 0.999

    def __post_init__(self) -> None:
        if self.decay is not None:
            checked_number("WeightAverage", "decay", self.decay, below=1)

    def init(self, params: Any) -> State:
        """The state before the first update, whose average is `params`."""
        slots = {name: {"mean": x.copy()} for name, x in _by_name("init", params).items()}
        return State(xp.zeros((), dtype=dt.int64, device=device_of(tree.leaves(params))), slots)

    def update(self, state: State, params: Any) -> State:
        """The state once `params` have been taken in."""
        values = _by_name("update", params)
        if not isinstance(state, State) or values.keys() != state.slots.keys():
            raise ArgumentError(
                "optim.WeightAverage: takes (state, params), with the state from init(params)"
            )

        def moved(mean: Tensor, x: Tensor) -> Tensor:
            share = 1 / xp.astype(state.step + 1, x.dtype) if self.decay is None else 1 - self.decay
            return xp.where(state.step == 0, x, mean + share * (x - mean))

        slots = {name: {"mean": moved(state.slots[name]["mean"], x)} for name, x in values.items()}
        return State(state.step + 1, slots)

    def average(self, state: State, params: _T) -> _T:
        """`params`, with the average in place of each that trains."""
        return _with_values(params, {name: own["mean"] for name, own in state.slots.items()}, True)
