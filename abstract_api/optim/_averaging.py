"""An average of the weights over the steps of training."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.define.op import device_of
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api.errors import ArgumentError
from abstract_api.nn._modules.slices import named_slices
from abstract_api.optim._arguments import checked_number
from abstract_api.optim._optimizer import State, by_name, marked, with_values

_T = TypeVar("_T")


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
        slots = _slots({name: x.copy() for name, x in by_name("init", params).items()}, params)
        return State(xp.zeros((), dtype=dt.int64, device=device_of(tree.leaves(params))), slots)

    def update(self, state: State, params: Any) -> State:
        """The state once `params` have been taken in."""
        means, values = _means(state, params), by_name("update", params)

        def moved(mean: Tensor, x: Tensor) -> Tensor:
            share = 1 / xp.astype(state.step + 1, x.dtype) if self.decay is None else 1 - self.decay
            return xp.where(state.step == 0, x, mean + share * (x - mean))

        slots = _slots({name: moved(means[name], x) for name, x in values.items()}, params)
        return State(state.step + 1, slots)

    def average(self, state: State, params: _T) -> _T:
        """`params`, with the average in place of each that trains."""
        return with_values(params, _means(state, params), True)


def _slots(means: dict[str, Tensor], params: Any) -> dict[str, dict[str, Tensor]]:
    slices = named_slices(params)
    return {name: marked({"average": mean}, slices.get(name)) for name, mean in means.items()}


def _means(state: State, params: Any) -> dict[str, Tensor]:
    """The averages by name, once `state` is known to be one for `params`."""
    if isinstance(state, State):
        found = {name: {k: x.shape for k, x in own.items()} for name, own in state.slots.items()}
        if found == {name: {"average": x.shape} for name, x in by_name("update", params).items()}:
            return {name: own["average"] for name, own in state.slots.items()}
    raise ArgumentError(
        "optim.WeightAverage: takes (state, params), with the state from its own init(params)"
    )
