"""The traces of one jitted function, and the decision to trace again.

A call uses a cached trace only if both of these hold, and is traced anew otherwise:

1. Its arguments give the same `CacheKey` (see `cache_key`).
2. The trace's `Guards` pass: nothing that it read from outside has changed (see `guards`).

The new trace is cached unless it had a side effect (see `side_effects`), or captured a tensor of an
enclosing transform.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from abstract_api._array.tensor import Tensor, stored_handle
from abstract_api._core.interfaces import AbstractContext
from abstract_api._dispatch.immediate import ImmediateTensorHandle
from abstract_api._support.cache import BoundedCache
from abstract_api._support.call_site import user_line
from abstract_api._support.counters import CACHE_HITS
from abstract_api._support.locks import new_lock
from abstract_api._transforms.base.naming import argument_names
from abstract_api._transforms.base.staging import StagingContext
from abstract_api._transforms.jit.argument_mutation import call_noting_mutations
from abstract_api._transforms.jit.cache_key import CacheKey, cache_key, difference
from abstract_api._transforms.jit.flat_call import FlatCall
from abstract_api._transforms.jit.function import TracedFunction
from abstract_api._transforms.jit.guards import Guards, guards_for
from abstract_api._transforms.jit.side_effects import Stored, effects_of
from abstract_api._transforms.jit.trace import record
from abstract_api.errors import ArgumentError, RetraceWarning
from abstract_api.rtti import isa

_MAX_TRACES = 256
_TRACES_BEFORE_WARNING = 8


class Trace(NamedTuple):
    function: TracedFunction
    captured: list[Tensor]
    """The outer tensors that it reads. They are the graph's last inputs, read at each call."""
    device: AbstractContext
    guards: Guards
    effect: str | None
    """The side effect or unguardable read, in words, that limits the trace to one call."""
    stored: list[Tensor]
    """The traced tensors that a side effect stored outside, which await their values."""


class TraceCache:
    """The traces of `f`. Threads share them, and only one at a time traces."""

    def __init__(self, f: Callable[..., Any], name: str) -> None:
        self.fast_paths: BoundedCache[Hashable, Any] = BoundedCache(_MAX_TRACES)
        """An index for `jit`'s fast path. It is cleared whenever a trace is dropped."""
        self.recent: Any = None
        """The fast path that was last taken, if it has a matcher."""
        self.hits = CACHE_HITS.ticker(name)
        self._f, self._name = f, name
        self._traces: BoundedCache[CacheKey, Trace] = BoundedCache(_MAX_TRACES)
        self._lock = new_lock()
        self._trace_count = 0
        self._latest: CacheKey | None = None

    def trace_for(self, call: FlatCall) -> tuple[Trace, bool]:
        """A trace that is valid for `call`, old or new, and whether it is in the cache."""
        try:
            key = cache_key(call)
            trace = self._traces.get(key)
        except TypeError as error:
            raise ArgumentError(
                f"jit of {self._name}: an argument that is not an array is static, and must be "
                f"hashable ({error}). Make its class a tree with ab.tree.register."
            ) from None
        if trace is None or trace.guards.changed():
            with self._lock:
                trace = self._traces.get(key)  # Another thread may have traced meanwhile.
                changed = trace and trace.guards.changed()
                if trace is None or changed:
                    return self._trace_again(key, call, changed)
        next(self.hits)
        return trace, True

    def _trace_again(self, key: CacheKey, call: FlatCall, changed: Any) -> tuple[Trace, bool]:
        self._drop_stale(key)
        trace = self._record(call)
        # A tensor of an enclosing transform is dead by the next call.
        if not all(isa(stored_handle(x), ImmediateTensorHandle) for x in trace.captured):
            return trace, False
        if not trace.effect:
            if len(self._traces) == _MAX_TRACES:
                self._clear_fast_paths()
            self._traces.put(key, trace)
        self._warn_if_frequent(key, changed, trace.effect)
        return trace, not trace.effect

    def _drop_stale(self, key: CacheKey) -> None:
        """Drop the trace for `key`, and any that keeps alive an object that has been replaced."""
        traces = list(self._traces.items())
        for old in [k for k, trace in traces if k == key or trace.guards.holds_replaced_object()]:
            self._traces.pop(old, None)
            self._clear_fast_paths()

    def _clear_fast_paths(self) -> None:
        self.fast_paths.clear()
        self.recent = None

    def _record(self, call: FlatCall) -> Trace:
        """Find the guards of `f`, run it on traced arguments, and look for its side effects."""
        staging = StagingContext(None if call.device_is_default else call.device, may_span=True)
        guards, effect, stored = Guards(), None, list[Tensor]()

        def run(arguments: Any) -> Any:
            nonlocal guards, effect, stored
            guards = guards_for(self._f, *arguments)
            result = call_noting_mutations(self._name, self._f, arguments)
            effect, stored = effects_of(guards, staging)
            return Stored(result, stored) if stored else result

        leaves = list(call.leaves)
        for position, array in zip(call.positions, call.arrays, strict=True):
            leaves[position] = array  # Another library's array has become a tensor, on a device.
        function = record(staging, self._name, run, call.structure, leaves, call.specs)
        return Trace(function, staging.captured, staging.device, guards, effect, stored)

    def _warn_if_frequent(self, key: CacheKey, changed: str | None, effect: str | None) -> None:
        previous, self._latest = self._latest or key, key
        self._trace_count += 1
        if self._trace_count != _TRACES_BEFORE_WARNING:
            return
        if effect:
            cause = (
                f"{effect}, which a graph cannot do. Do that outside the function, pass state in "
                "and return it, and draw random numbers with ab.random"
            )
        elif changed:
            cause = f"`{changed}` has changed. Pass it as an argument"
        else:
            count = max(k.structure.child(0).num_children for k in (previous, key))
            cause = difference(previous, key, argument_names(self._f, count))
            cause += ". Pass changing numbers as tensors, and name changing sizes in `specs`"
        message = f"{self._name} has been traced {self._trace_count} times, now because {cause}."
        warnings.warn_explicit(message, RetraceWarning, *user_line()[:2])
