"""Side effects of a jitted function, such as `self.steps += 1`, which a graph cannot repeat.

A trace with a side effect serves one call, and is not cached. A traced tensor that it stores, as
`self.mask = ab.tril(...)` does, becomes an extra output, and gets its value once the graph has run.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from abstract_api._array.tensor import Tensor, store_handle, stored_handle
from abstract_api._transforms.base.staging import StagingContext
from abstract_api._transforms.jit.guards.checks import ABSENT, Change, Guards
from abstract_api._transforms.jit.guards.contents import still_cached
from abstract_api._transforms.jit.guards.origins import INERT


class Stored(NamedTuple):
    """The result of a call that stored tensors, and their values."""

    result: Any
    values: list[Tensor]


def effects_of(guards: Guards, staging: StagingContext) -> tuple[str | None, list[Tensor]]:
    """Why the trace that has just run must not be used again, if so, and the tensors it stored."""
    changes = guards.finish()
    if changes and not guards.unguardable and all(map(_caches_dead_tracer, changes)):
        # Keep this trace: its graph computes the tensor, and a second would find a dead tracer.
        guards.accept()
        return None, []
    effect = guards.unguardable and f"it reads `{guards.unguardable}`"
    effect = effect or next((f"it changes `{change.name}`" for change in changes), None)
    found = _tensors_in(change.new for change in changes)
    return effect, [x for x in found if staging.owns(stored_handle(x))]


def _caches_dead_tracer(change: Change) -> bool:
    """Whether it only caches a tensor from a closed subgraph, which cannot become an output."""
    _, old, new = change
    if type(old) is tuple and type(new) is tuple:
        only_adds = still_cached(old, new)
    else:
        only_adds = old is None or old is ABSENT
    return only_adds and any(stored_handle(x).context.closed for x in _tensors_in([new]))


def _tensors_in(roots: Iterable[object]) -> list[Tensor]:
    """The tensors that these objects hold, at any depth."""
    pending = list(roots)
    seen: dict[int, object] = {}
    for value in pending:
        if id(value) not in seen:
            seen[id(value)] = value
            if type(value) is FunctionType:
                pending += value.__closure__, value.__defaults__
            elif not issubclass(type(value), (Tensor, type, ModuleType, *INERT)):
                pending += gc.get_referents(value)
    return [value for value in seen.values() if issubclass(type(value), Tensor)]  # type: ignore[misc]


def fill_in(tensors: Sequence[Tensor], stored: Stored) -> Any:
    """Give the stored tensors their values, and return the result."""
    for tensor, value in zip(tensors, stored.values, strict=True):
        store_handle(tensor, value.handle)
    return stored.result
