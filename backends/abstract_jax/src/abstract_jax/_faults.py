"""Errors inside an XLA computation, which cannot raise.

A computation carries a status through its ops, branches and loops, and returns it. The status names
the first fault. After one, loops stop and nothing is printed, and the caller raises.

To read the status is to wait for the computation. So indices that are simply its inputs, such as
tokens and labels, are checked on the host before it starts, and it then needs no status.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from abstract_api.backend import DeferredIndexErrors, check_indices

current: ContextVar[Faults] = ContextVar("faults")
"""Those of the computation that this thread is tracing."""


class Status(NamedTuple):
    fault: Any
    """The number of the first fault, from 1. It is 0 if there has been none."""
    detail: Any


_CLEAR = Status(np.int64(0), np.int64(0))


class Faults:
    """What can go wrong in one computation, and while it is traced, its status so far."""

    def __init__(self) -> None:
        self.status = _CLEAR
        self._raisers: list[Callable[[int], object]] = []
        self._inputs: dict[int, tuple[Array, int]] = {}
        """By id, each traced array that has just the values of an input, and its position."""
        self._host_checks: dict[tuple[int, int, int], None] = {}

    @contextlib.contextmanager
    def collecting(self, inputs: Sequence[Array]) -> Iterator[None]:
        """Be the current ones, for the length of a trace."""
        self._inputs = {id(x): (x, i) for i, x in enumerate(inputs)}
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)
            self.status, self._inputs = _CLEAR, {}

    def same_values(self, result: Array, source: Array) -> Any:
        """Note that `result` has the values of `source` in the same order, and return it."""
        if id(source) in self._inputs:
            self._inputs[id(result)] = result, self._inputs[id(source)][1]
        return result

    def require_in_range(self, index: Array, size: int, from_end: bool = True) -> None:
        """Make it a fault if an element of `index` is beyond an axis of this size."""
        if not index.size:
            return
        low = -size if from_end else 0
        if not isinstance(index, jax.core.Tracer):
            known = np.asarray(index)
            if low <= known.min() and known.max() < size:
                return
        # The status is still this very object if no branch, loop, print or check came first.
        if id(index) in self._inputs and self.status is _CLEAR:
            self._host_checks[self._inputs[id(index)][1], low, size] = None
            return
        if not size:
            self.report(True, lambda found: check_indices([0], [np.array(found)]), index.ravel()[0])
            return
        errors = DeferredIndexErrors(jnp)
        errors.in_range(index, size, from_end=from_end)
        moved = errors.take()[0]
        # Of the pair that `check` takes, only the first is unknown before the run.
        signed = size if from_end else -size
        self.report(moved != 0, lambda by: errors.check(np.array([by, signed])), moved)

    def report(self, failed: Any, raiser: Callable[[int], object], detail: Any = 0) -> None:
        """If `failed` turns out true, have the caller run `raiser(detail)`, which must raise."""
        self._raisers.append(raiser)
        new = Status(np.int64(len(self._raisers)), jnp.asarray(detail, np.int64))
        first = failed if self.status is _CLEAR else failed & (self.status.fault == 0)
        self.status = Status(
            *(jnp.where(first, *pair) for pair in zip(new, self.status, strict=True))
        )

    def final_status(self) -> Any:
        """The status as one array, or None if nothing can go wrong."""
        return jnp.stack(self.status) if self._raisers else None

    def check_inputs(self, arrays: Sequence[Array]) -> None:
        """Raise the fault that shows in the inputs of a run."""
        for position, low, size in self._host_checks:
            index = np.asarray(arrays[position])
            # This is several times quicker to call than `min` and `max`.
            if index.item(index.argmin()) < low or index.item(index.argmax()) >= size:
                check_indices([size], [index.astype(np.int64)], from_end=low < 0)

    def check_status(self, status: Any) -> None:
        """Wait for the run that gave this status, and raise its fault."""
        fault, detail = np.asarray(status).tolist()
        if fault:
            self._raisers[fault - 1](detail)
