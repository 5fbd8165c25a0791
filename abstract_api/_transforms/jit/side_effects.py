"""What a jitted function does outside itself while it is traced, and which its graph does not do.

Such a trace serves one call. The tensors that it has stored, as `self.mask = ab.tril(...)` does,
become outputs of the graph too, and are given their values when that has run.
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
    if changes and not guards.draws_from and all(map(_is_lost_set_up, changes)):
        # The graph computes what was cached, whereas another trace would fail to read it.
        guards.accept()
        return None, []
    effect = guards.draws_from and f"it reads `{guards.draws_from}`"
    effect = effect or next((f"it changes `{change.name}`" for change in changes), None)
    found = _tensors_in(change.new for change in changes)
    return effect, [x for x in found if staging.owns(stored_handle(x))]


def _is_lost_set_up(change: Change) -> bool:
    """Whether it only adds a tensor from inside `scan` or the like, which no output can reach."""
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
