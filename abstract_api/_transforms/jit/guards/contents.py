"""What a guard keeps of an array, a random generator or a cache, to tell if it has changed."""

from __future__ import annotations

import array
import gc
import hashlib
import pickle
from typing import Any

import numpy as np

from abstract_api._dispatch.scope import Scope, placement
from abstract_api._plugins.registry import adopt

BUFFERS = bytearray, memoryview, array.array
# Comparing with a copy is ten times quicker than hashing, but a large array is not worth copying.
_LARGEST_COPY = 1 << 22
_BLOCK = 1 << 16


def fingerprint(value: Any) -> tuple[Any, ...]:
    """A value that is the same only for arrays with the same elements."""
    if not isinstance(value, np.ndarray):
        return fingerprint(_on_host(value))
    if value.dtype.hasobject:
        return value.shape, *value.flat
    if isinstance(value, np.ma.MaskedArray):
        return fingerprint(value.data), fingerprint(np.ma.getmaskarray(value))
    if value.nbytes <= _LARGEST_COPY:
        return value.shape, value.dtype, value.tobytes()
    digest = hashlib.sha256()
    for block in np.nditer(value, ("external_loop", "buffered"), order="C", buffersize=_BLOCK):
        digest.update(block.tobytes())  # type: ignore[attr-defined]
    return value.shape, value.dtype, digest.digest()


def _on_host(value: Any) -> np.ndarray[Any, Any]:
    if hasattr(value, "requires_grad"):
        value = value.detach()
    with Scope(None, placement()):
        return np.asarray(adopt(value) or value)


def generator_state(generator: Any) -> Any:
    """A value that changes with each draw from a generator of Python's, NumPy's or torch's."""
    if type(generator).__module__.startswith("torch"):
        return fingerprint(generator.get_state())
    return pickle.dumps(generator)


def cached_results(function: Any) -> tuple[Any, ...]:
    """All that a function with an `lru_cache` can return without running, and perhaps its keys."""
    # The cache has no public way in, but shows what it holds to the garbage collector.
    own = vars(function), function.__wrapped__
    held = [x for x in gc.get_referents(function) if not any(x is y for y in own)]
    table = next(x for x in reversed(held) if type(x) is dict)
    if function.cache_info().maxsize is None:
        return tuple(table.values())
    return tuple(x for x in held if x is not table and not isinstance(x, type))


def still_cached(before: tuple[Any, ...], now: tuple[Any, ...]) -> bool:
    """Whether a cache has dropped none of these results."""
    return set(map(id, now)).issuperset(map(id, before))
