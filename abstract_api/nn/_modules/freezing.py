"""Frozen parameters: leaves that get no gradient, and that optimisers leave alone."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Any, TypeVar

from abstract_api import tree as trees
from abstract_api._array.stop_gradient import stop_gradient
from abstract_api._core import dtypes as dt
from abstract_api._dispatch.scope import active
from abstract_api._support import pytrees
from abstract_api._support.suggest import suggest
from abstract_api.errors import ArgumentError
from abstract_api.nn._modules.layout import layout_of, leaves_of
from abstract_api.nn._modules.module import Module
from abstract_api.nn._modules.slices import named_slices, with_slices

_M = TypeVar("_M", bound=Module)


def freeze(module: _M, /, *names: str) -> _M:
    """A copy of `module` in which the named parameters, or else all, are frozen.

    A name is that of a parameter or a submodule, and may have wildcards, as in `"*.bias"`.
    """
    chosen = _chosen("freeze", module, names)
    return _with_frozen(module, layout_of(module).frozen_leaves | chosen)


def unfreeze(module: _M, /, *names: str) -> _M:
    """A copy of `module` in which the named parameters, or else all, are not frozen."""
    chosen = _chosen("unfreeze", module, names)
    return _with_frozen(module, layout_of(module).frozen_leaves - chosen)


def trainable(tree: Any, /) -> list[bool]:
    """For each leaf of `tree`, in the order of `ab.tree.leaves`, whether it is not frozen."""
    return [not frozen for frozen in pytrees.frozen_flags(trees.structure(tree))]


def partition(module: Module, /) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parameters that train and those that do not, each by name.

    `module.replace(trainable)` puts them back, so they can be differentiated or saved alone.
    Integers and bools count as frozen.
    """
    if not isinstance(module, Module):
        raise ArgumentError(f"partition takes a Module, not a {type(module).__name__}")
    halves: tuple[dict[str, Any], dict[str, Any]] = {}, {}
    for (name, x), trains in zip(module.named_parameters().items(), trainable(module), strict=True):
        halves[not trains or dt.as_dtype(x.dtype) not in dt.FLOATING][name] = x
    slices = named_slices(module)
    return with_slices(halves[0], slices), with_slices(halves[1], slices)


def _with_frozen(module: _M, frozen: frozenset[int]) -> _M:
    layout, leaves = layout_of(module), list(leaves_of(module))
    if active() is not None:
        # A graph may be differentiated later, when the module and its flags are gone.
        for i in frozen - layout.frozen_leaves:
            leaves[i] = stop_gradient(leaves[i])
    return layout.with_frozen(frozen).fill(tuple(leaves))  # type: ignore[no-any-return]


def matches(name: str, pattern: str) -> bool:
    """Whether `pattern`, which may have wildcards, names this parameter or a module around it."""
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _chosen(subject: str, module: Module, patterns: tuple[str, ...]) -> set[int]:
    if not isinstance(module, Module):
        raise ArgumentError(
            f"{subject} takes a Module, not a {type(module).__name__}. Name the part of it that "
            f'you mean, as in nn.{subject}(model, "layers.0.weight").'
        )
    index = layout_of(module).index
    chosen = set() if patterns else set(index.values())
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ArgumentError(f"{subject}: each name is a string, not {pattern!r:.80}")
        found = [number for name, number in index.items() if matches(name, pattern)]
        if not found:
            raise ArgumentError(
                f"{subject}: no parameter matches {pattern!r}. {suggest(pattern, index)}"
            )
        chosen.update(found)
    return chosen
