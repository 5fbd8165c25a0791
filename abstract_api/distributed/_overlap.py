"""The kernels that start a collective, for the compiler's `overlap` pass."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.define.op import wrap
from abstract_api._array.tensor import Tensor, stored_handle
from abstract_api._core.op_record import Signature
from abstract_api._dispatch.immediate import ImmediateContext, ImmediateTensorHandle, Kernel
from abstract_api._dispatch.scope import Scope
from abstract_api._parallel.rendezvous import this_thread
from abstract_api._plugins.registry import context as context_named
from abstract_api.distributed._background import Flight, Job, worker_of
from abstract_api.distributed._processes import (
    ProcessGroup,
    count_bytes,
    in_transit,
    is_on_all_ranks,
)
from abstract_api.distributed._world import processes
from abstract_api.rtti import cast

_Run = Callable[[list[Any]], tuple[Any, ...]]


class _Call(threading.local):
    flight: Flight
    """That of the innermost compiled function that this thread is running."""


class Overlap:
    """The collectives that one compiled function runs in the background."""

    def __init__(self, context: ImmediateContext, count: int) -> None:
        self._context = context
        self._count = count
        self._call = _Call()

    def start(self, signature: Signature, number: int) -> Kernel:
        """A kernel for the `number`th of them, which gives a function that waits for the result.

        That keeps the input until it has been sent, so nothing takes it for free to overwrite.
        """
        assert signature.op.driver is not None
        blocking = signature.op.driver(signature, self._context)

        def kernel(native: Any) -> Callable[[], Any]:
            flight = self._call.flight
            if this_thread.rendezvous is None:
                group = processes(signature.params["group"])
                if group.size > 1 and group.transport.route(self._context).on_host:
                    return self._submit(flight, number, group, signature, native)
            flight.postponed[number] = functools.partial(blocking, native)
            return functools.partial(_run_postponed, flight, number)

        return kernel

    def _submit(
        self, flight: Flight, number: int, group: ProcessGroup, signature: Signature, native: Any
    ) -> Callable[[], Any]:
        context, worker = self._context, worker_of(group.transport)
        if worker not in flight.workers:  # From then on, the flight has the error itself.
            group.transport.check(signature.params["label"] or signature.op.name)
        x = wrap(context.wrap(native, signature.inputs[0]))
        # The arrays of a lazy backend may belong to the thread that made them.
        if context.buffers is None or context.buffers.host_memory is None:
            with Scope(None, context), in_transit():
                x = xp.asarray(np.asarray(x), device=context_named("numpy"))

        def run(overtakes: int) -> Tensor:
            with Scope(None, x.device), in_transit():
                return group.exchange(signature, x, overtakes)

        def wait() -> Any:
            y = cast(stored_handle(worker.result(flight, number)), ImmediateTensorHandle)
            flight.awaited += 1
            count_bytes(signature, context.name)
            if y.context is not context:
                with in_transit():
                    y = cast(context.constant(y.context.to_numpy(y.native)), ImmediateTensorHandle)
            return y.native

        worker.submit(flight, number, Job(run, group.give_up))
        return wait

    def supervised(self, run: _Run) -> _Run:
        """`run`, which has the starts, made to leave the group in order if it raises."""

        def consume(arrays: list[Any]) -> tuple[Any, ...]:
            outer = getattr(self._call, "flight", None)
            flight = self._call.flight = Flight(list(range(self._count)))
            try:
                return run(arrays)
            except BaseException as error:
                is_news = error is not flight.error and not is_on_all_ranks(error)
                if is_news and flight.awaited < self._count:
                    for worker in flight.workers:
                        worker.abandon(flight, error)
                raise
            finally:
                self._call.flight = outer  # type: ignore[assignment]

        return consume


def _run_postponed(flight: Flight, number: int) -> Any:
    """With no other process to wait for, collectives run at their waits, in the program's order."""
    for earlier in sorted(n for n in flight.postponed if n <= number):
        flight.results[earlier] = flight.postponed.pop(earlier)()
        flight.unfinished.remove(earlier)
    flight.awaited += 1
    return flight.results.pop(number)
