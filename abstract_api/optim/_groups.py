"""An optimiser, and so settings, for each group of parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from abstract_api import tree
from abstract_api._array.tensor import Tensor
from abstract_api._support.public_paths import pickled
from abstract_api._support.suggest import suggest
from abstract_api.errors import ArgumentError
from abstract_api.nn._modules.freezing import matches
from abstract_api.optim._optimizer import Optimizer, State

_Selector = str | Callable[[str, Tensor], bool]


@pickled
@dataclass(frozen=True)
class _Groups(Optimizer):
    members: tuple[tuple[_Selector, Optimizer], ...]

    def init(self, params: Any) -> State:
        names = tree.names(params)
        for selector, _ in self.members:
            if (
                isinstance(selector, str)
                and selector != "*"
                and not any(matches(name, selector) for name in names)
            ):
                raise ArgumentError(
                    f"optim.groups: no parameter matches {selector!r}. {suggest(selector, names)}"
                )
        return super().init(params)

    def _rule_for(self, name: str, parameter: Tensor) -> Optimizer:
        for selector, optimizer in self.members:
            if matches(name, selector) if isinstance(selector, str) else selector(name, parameter):
                return optimizer._rule_for(name, parameter)
        raise ArgumentError(
            f'optim.groups: {name!r} is in no group. Add a last group "*", or freeze it.'
        )


def groups(optimizers: Mapping[Any, Optimizer], /) -> Optimizer:
    """One optimiser that steps each parameter by the first of `optimizers` whose key selects it.

    A key is a name with wildcards, as for `nn.freeze`, or a function of a name and a parameter.
    """
    if not isinstance(optimizers, Mapping) or not all(
        (isinstance(selector, str) or callable(selector)) and isinstance(optimizer, Optimizer)
        for selector, optimizer in optimizers.items()
    ):
        raise ArgumentError(
            'optim.groups: takes a dict such as {"head": optim.adam(1e-3), "*": optim.sgd(0.1)}, '
            f"not {optimizers!r:.80}"
        )
    if "*" in list(optimizers)[:-1]:
        raise ArgumentError('optim.groups: "*" takes every parameter, so it must come last')
    return _Groups(0.0, tuple(optimizers.items()))
