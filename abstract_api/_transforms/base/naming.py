"""Names for the flat inputs and outputs of a function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from abstract_api._support import pytrees


def argument_names(f: Callable[..., Any], count: int) -> list[str]:
    """What `f` calls its first `count` positional arguments."""
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):  # Some builtins have no signature.
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "input")
    return (names + [f"{rest}.{i}" for i in range(count - len(names))])[:count]


def leaf_names(root: str, structure: pytrees.PyTreeSpec) -> list[str]:
    """The path from `root` to each leaf, as in `params.layers.0.w`."""
    return [".".join([root, *steps]) for steps in pytrees.paths(structure)]


def distinct(names: Iterable[str]) -> list[str]:
    """`names`, with a number added to each repeat."""
    result = list(names)
    taken = set(result)
    repeats: dict[str, int] = {}
    for position, name in enumerate(result):
        if name in repeats:
            while result[position] in taken:
                repeats[name] += 1
                result[position] = f"{name}_{repeats[name]}"
            taken.add(result[position])
        else:
            repeats[name] = 0
    return result
