"""The trees of a model's arguments and results, and the caches of `transformers` in them."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

import abstract_api as ab
from abstract_api.errors import UnsupportedError
from abstract_torch._context import to_torch


@dataclasses.dataclass(frozen=True)
class Leaf:
    """Stands for a tensor, or a dynamic number, in a tree."""

    number: int


def plain_tree(value: Any) -> Any:
    """A tree as data. `abstract_api.interop._aten.signature` has the form."""
    if isinstance(value, Leaf):
        return {"leaf": value.number}
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, Mapping):
        if not all(isinstance(key, bool | int | float | str | None) for key in value):
            raise UnsupportedError(
                f"from_torch_module: keys must be strings or numbers, unlike {list(value)!r:.80}"
            )
        return {"dict": [[key, plain_tree(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = list(map(plain_tree, value))
        if fields := getattr(value, "_fields", None) or getattr(value, "__match_args__", None):
            return {"record": [type(value).__name__, list(fields), items]}
        return {"list" if isinstance(value, list) else "tuple": items}
    if dataclasses.is_dataclass(value):
        return plain_tree(_fields_of(value))
    if isinstance(value, torch.dtype | torch.device):
        return {"text": str(value)}
    raise UnsupportedError(
        f"from_torch_module: the model takes or returns a {type(value).__name__}, which is no "
        "tensor, number, sequence, mapping or dataclass. Wrap it in a module that converts that."
    )


def _fields_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def mapped(f: Callable[[Any], Any], value: Any) -> Any:
    """A tree with `f` of each leaf, and the containers that it had."""
    if isinstance(value, list | tuple):
        items = [mapped(f, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        value = copy.copy(value)
        for key, item in list(value.items()):
            value[key] = mapped(f, item)
        return value
    return f(value)


def example_leaf(x: Any) -> Any:
    """A leaf of the example, as torch.export should see it.

    Each tensor is a new one, since the export would take two that are the same for one input.
    """
    if isinstance(x, np.ndarray | ab.Tensor):
        x = to_torch(ab.asarray(x, copy=True))
    if isinstance(x, torch.Tensor):
        return x.detach().clone(memory_format=torch.contiguous_format)
    return mapped(example_leaf, cache_tensors(x)) if is_cache(x) else x


def is_cache(x: Any) -> bool:
    """Whether `x` is a cache of keys and values from `transformers`."""
    return any(
        (cls.__module__, cls.__name__) == ("transformers.cache_utils", "Cache")
        for cls in type(x).__mro__
    )


def cache_tensors(cache: Any) -> tuple[tuple[Any, ...], ...]:
    """For each layer, its keys and values, and then those of cross-attention if it has that."""
    if hasattr(cache, "cross_attention_cache"):
        own, cross = map(cache_tensors, (cache.self_attention_cache, cache.cross_attention_cache))
        return tuple(a + b for a, b in zip(own, cross, strict=False)) if cross else own
    return tuple(map(_layer_tensors, cache.layers))


def _layer_tensors(layer: Any) -> Any:
    if type(layer).__name__.startswith("Dynamic"):
        return layer.keys, layer.values
    # Such as the states of a recurrent layer.
    return {
        name: held
        for name, held in vars(layer).items()
        if any(map(torch.is_tensor, held.values() if isinstance(held, dict) else [held]))
    }


def cache_with(example: Any, tensors: Any) -> Any:
    """A cache like `example` that holds these tensors."""
    cache = copy.copy(example)
    if hasattr(cache, "cross_attention_cache"):
        cache.is_updated = dict(cache.is_updated)
        for name, start in (("self_attention_cache", 0), ("cross_attention_cache", 2)):
            pairs = [layer[start : start + 2] for layer in tensors if layer[start:]]
            setattr(cache, name, cache_with(getattr(cache, name), pairs))
        return cache
    cache.layers = list(map(copy.copy, cache.layers))
    for layer, held in zip(cache.layers, tensors, strict=True):
        if type(layer).__name__ != "DynamicLayer":
            raise UnsupportedError(
                f"from_torch_module: a cache with a {type(layer).__name__} keeps state in Python, "
                "so it cannot be an argument. Import the model without it."
            )
        layer.keys, layer.values = held
    return cache


def plain_result(value: Any) -> Any:
    """A model's result in containers that torch.export knows."""
    if is_cache(value):
        return cache_tensors(value)
    if isinstance(value, Mapping):
        return {key: plain_result(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return plain_result(_fields_of(value))
    return mapped(plain_result, value) if isinstance(value, list | tuple) else value
