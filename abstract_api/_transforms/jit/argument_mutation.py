"""Changes that a jitted function makes to the lists and dicts among its arguments.

The function is traced on copies of them. So the changes become part of its result, and each call
makes them again in the caller's own.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from abstract_api._support import pytrees
from abstract_api.errors import TracingError

_MUTABLE = list, dict, OrderedDict, defaultdict


class Mutated(NamedTuple):
    """The result of a call that changed its arguments."""

    result: Any
    mutations: list[tuple[int, list[Any], dict[Any, Any]]]
    """For each changed container: its position in `_walk`, its keys, and its new entries."""


def _walk(value: Any, containers: list[Any], others: list[Any]) -> None:
    if type(value) in _MUTABLE:
        containers.append(value)
    elif not isinstance(value, tuple):
        others.append(value)
        return
    for item in value.values() if isinstance(value, dict) else value:
        _walk(item, containers, others)


def _entries(container: Any) -> dict[Any, Any]:
    return dict(container if isinstance(container, dict) else enumerate(container))


def _identities(values: list[Any]) -> Any:
    """The leaves, to keep them alive so that their ids stay unique, and a key to compare."""
    leaves, structure = pytrees.flatten_as_written(values)
    return leaves, (list(map(id, leaves)), structure)


def call_noting_mutations(name: str, f: Callable[..., Any], arguments: Any) -> Any:
    """Call `f` on `(args, kwargs)`. If it changes a list or dict in them, return a `Mutated`."""
    containers: list[Any] = []
    others: list[Any] = []
    _walk(arguments, containers, others)
    before, fixed = list(map(_entries, containers)), _identities(others)
    result = f(*arguments[0], **arguments[1])
    if _identities(others)[1] != fixed[1]:
        raise TracingError(
            f"jit of {name} changes an argument that is a tree, but neither a list nor a dict. "
            "Later calls could not do that: return a changed copy, or assign into its tensors."
        )
    mutations = []
    for number, (old, new) in enumerate(zip(before, map(_entries, containers), strict=True)):
        changed = {key: x for key, x in new.items() if key not in old or old[key] is not x}
        if changed or list(old) != list(new):
            mutations.append((number, list(new), changed))
    return Mutated(result, mutations) if mutations else result


def replay_mutations(mutated: Mutated, arguments: Any) -> Any:
    """Change the tree `arguments` as the function did its copy, and return the result."""
    containers: list[Any] = []
    _walk(arguments, containers, [])
    uses = Counter(map(id, containers))
    if any(uses[id(containers[number])] > 1 for number, _, _ in mutated.mutations):
        raise TracingError(
            "a jitted function changes a list or a dict that it was given twice, and was traced "
            "with two distinct ones. Pass a copy."
        )
    for number, keys, changed in mutated.mutations:
        container = containers[number]
        entries = {**_entries(container), **changed}
        container.clear()
        if isinstance(container, dict):
            container.update({key: entries[key] for key in keys})
        else:
            container.extend(entries[key] for key in keys)
    return mutated.result
