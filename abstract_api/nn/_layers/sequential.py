"""`Sequential`, and the layers that only fill a place in one."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

from abstract_api import random
from abstract_api._array import namespace as xp
from abstract_api._array.define.op import fresh
from abstract_api._array.tensor import Operand, Tensor
from abstract_api.errors import ArgumentError, IndexingError
from abstract_api.nn._modules.module import Module, fields_of


class Sequential(Module):
    """Layers or plain functions, applied in turn. Its parameters are named as in `0.weight`."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for position, layer in enumerate(layers):
            if not callable(layer):
                raise ArgumentError(
                    f"Sequential: layer {position} is a {type(layer).__name__}, which cannot be "
                    "called. Give the layers one by one, as in Sequential(*layers)."
                )
            setattr(self, str(position), layer)

    def initial_state(self) -> dict[str, Any]:
        """The `initial_state()` of each layer that has one, by its position as a string."""
        return {
            str(position): layer.initial_state()
            for position, layer in enumerate(self)
            if hasattr(layer, "initial_state")
        }

    def __call__(
        self,
        x: Any,
        state: dict[str, Any] | None = None,
        *,
        training: bool | None = None,
        key: Tensor | None = None,
    ) -> Any:
        """The last layer's result, or with a `state`, that and the next state.

        Each layer that has a parameter `key` gets a key of its own, unless `training` is False, and
        each with a parameter `training` gets that. One with a state is called as `BatchNorm` is.
        """
        if state is not None and (not isinstance(state, dict) or training is None):
            raise ArgumentError(
                "Sequential: call it as model(x, key=key), or as model(x, state, training=...) "
                "with the dict from model.initial_state()"
            )
        stateful = {str(i) for i, layer in enumerate(self) if hasattr(layer, "initial_state")}
        if surplus := (state or {}).keys() - stateful:
            raise ArgumentError(
                f"Sequential: the state has entries for {sorted(surplus)}, which are not layers "
                "with a state. A slice numbers its layers from 0: renumber the state too."
            )
        after = {}
        for position, layer in enumerate(self):
            name = str(position)
            options: dict[str, Any] = {}
            call = type(layer).__call__ if isinstance(layer, Module) else layer
            if key is not None and training is not False and _takes(call, "key"):
                options["key"] = random.fold_in(key, position)
            if state is not None and name in state:
                x, after[name] = layer(x, state[name], training=training, **options)
            elif hasattr(layer, "initial_state") and not isinstance(layer, Sequential):
                raise ArgumentError(
                    f"Sequential: layer {name}, a {type(layer).__name__}, needs a state. Call "
                    "model(x, state, training=...), and start with model.initial_state()."
                )
            else:
                if training is not None and _takes(call, "training"):
                    options["training"] = training
                x = layer(x, **options)
        return x if state is None else (x, after)

    def __iter__(self) -> Iterator[Any]:
        return (layer for name, layer in fields_of(self).items() if name.isdecimal())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: int | slice) -> Any:
        layers = list(self)
        if isinstance(index, slice):
            return Sequential(*layers[index])
        if not -len(layers) <= operator.index(index) < len(layers):
            raise IndexingError(f"there is no layer {index} in a Sequential of {len(layers)}")
        return layers[index]


class Identity(Module):
    """A layer that does nothing, to stand in for another."""

    def __call__(self, x: Any) -> Any:
        """`x`. A tensor comes back under a new name, so an assignment to that spares `x`."""
        return fresh(x) if isinstance(x, Tensor) else x


class Flatten(Module):
    """`ab.flatten` as a layer. By default it keeps the batch, and merges all other axes."""

    start_axis: int = 1
    end_axis: int = -1

    def __call__(self, x: Operand) -> Tensor:
        """`x` with the axes merged."""
        return xp.flatten(x, self.start_axis, self.end_axis)


@functools.lru_cache(256)
def _takes(f: Callable[..., Any], parameter: str) -> bool:
    try:
        return parameter in inspect.signature(f).parameters
    except ValueError:  # Some built-in functions have no signature.
        return False
