"""`prefetch`: a thread that reads batches ahead of the loop, and moves them to a device."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral, Real
from queue import Empty, SimpleQueue
from typing import Any, Self

from abstract_api import tree
from abstract_api._array.conversion import COPY, by_way_of_host
from abstract_api._array.define.op import wrap
from abstract_api._array.tensor import Device, Tensor
from abstract_api._core.hidden_arrays import refuse_hidden_arrays
from abstract_api._core.host import HostArray
from abstract_api._core.interfaces import AbstractTensorHandle
from abstract_api._data.batch_leaves import is_not_numeric
from abstract_api._dispatch.immediate import ImmediateContext
from abstract_api._dispatch.scope import as_device, placement
from abstract_api._support.call_site import on_behalf_of, user_line
from abstract_api._transforms.base.leaves import as_array
from abstract_api.errors import ArgumentError, PackedError, UnsupportedError, WaitError
from abstract_api.rtti import dyn_cast, isa

_SECONDS_TO_STOP = 5.0
_Upload = Callable[[HostArray], AbstractTensorHandle]


def prefetch(
    batches: Iterable[Any], *, device: Device = None, size: int = 2, timeout: float | None = 600.0
) -> Prefetcher:
    """An iterator over `batches`, which a thread reads ahead and copies to `device`.

    A batch is a tree. Its arrays and tensors become new tensors, and its other leaves are kept.
    The thread starts at once, and is never more than `size` batches ahead, counting the one that it
    is making. If it raises, the loop gets that exception after the batches before it.

    `next` raises `WaitError` after `timeout` seconds without a batch, and can then be tried again.
    None waits for ever. To stop early, drop the iterator, call its `close`, or use it in `with`.
    Dropping is not enough if `batches` refers to the iterator, as a method of its owner does.
    """
    if isinstance(size, bool) or not isinstance(size, Integral) or size < 1:
        raise ArgumentError(f"prefetch: `size` must be an int of 1 or more, not {size!r:.80}")
    if timeout is not None and (
        isinstance(timeout, bool) or not isinstance(timeout, Real) or not timeout >= 0
    ):
        raise ArgumentError(
            f"prefetch: `timeout` must be 0 or more seconds, or None, not {timeout!r:.80}"
        )
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        remedy = " Call it, and pass what it returns." if callable(batches) else ""
        raise ArgumentError(f"prefetch: cannot iterate over a {type(batches).__name__}.{remedy}")
    target = dyn_cast(named := as_device(device), ImmediateContext)
    if target is None:
        raise ArgumentError(f"prefetch: {named.name} holds no values. Give an eager `device`.")
    seconds = None if timeout is None or timeout > threading.TIMEOUT_MAX else float(timeout)
    return Prefetcher(_Producer(batches, target, int(size)), seconds)


class Prefetcher(Iterator[Any]):
    """What `prefetch` returns. Its thread does not refer to it, so dropping it stops the thread."""

    def __init__(self, producer: _Producer, timeout: float | None) -> None:
        self._producer = producer
        self._timeout = timeout
        self._stop = weakref.finalize(self, producer.stop)  # Finalizers also run at exit.
        producer.thread.start()

    def __next__(self) -> Any:
        producer = self._producer
        if producer.stopped:
            raise StopIteration
        if producer.process != os.getpid():
            raise UnsupportedError(
                "prefetch: this iterator was made before a fork, and its thread stayed in the "
                "parent process. Call ab.prefetch in the child."
            )
        try:
            item = producer.ready.get(timeout=self._timeout)
        except Empty:
            raise WaitError(
                f"prefetch: no batch came within {self._timeout:g} seconds. Call next() again to "
                "go on waiting, or give a longer `timeout`."
            ) from None
        if not isinstance(item, _End):
            producer.room.put(None)
            return item
        producer.ready.put(_End())  # Another thread may be waiting too.
        try:
            self.close()
        finally:
            if item.error is not None:
                raise item.error
        raise StopIteration

    def close(self) -> None:
        """Drop the waiting batches, close the source if it is a generator, and end the thread.

        It waits up to five seconds for a batch that is being made. If that takes longer, it logs a
        warning and returns, and the thread does the rest once the batch is done.
        """
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@dataclass
class _End:
    error: BaseException | None = None


class _Producer:
    """The thread, and all that it shares with the consumer.

    The garbage collector may call `stop` in any thread and between any two steps. A `SimpleQueue`
    is safe against that, which a lock or a condition is not.
    """

    def __init__(self, batches: Iterable[Any], target: ImmediateContext, size: int) -> None:
        self.ready: SimpleQueue[Any] = SimpleQueue()
        self.room: SimpleQueue[None] = SimpleQueue()
        """Has an item for each batch that the consumer has taken."""
        self.stopped = False
        self.process = os.getpid()
        self._target = target
        self._size = size
        self._caller = user_line()
        self._closing_error: BaseException | None = None
        # The source gets the caller's placement and no other variable, so it sees no transform.
        variables = contextvars.Context()
        variables.run((dyn_cast(placement(), ImmediateContext) or target).__enter__)
        arguments = self._run, variables.run(iter, batches), target.uploading()
        # As a daemon, a thread that is stuck in the source does not keep the process alive.
        self.thread = threading.Thread(
            target=variables.run, args=arguments, name="ab.prefetch", daemon=True
        )

    def _run(
        self, source: Iterator[Any], uploading: contextlib.AbstractContextManager[_Upload]
    ) -> None:
        end = _End()
        try:
            with uploading as upload:
                self._fill(source, upload)
        except BaseException as error:
            end.error = error
        try:
            if isinstance(source, Generator | Prefetcher):
                source.close()
        except BaseException as error:
            self._closing_error = error
        self.ready.put(_End() if self.stopped else end)

    def _fill(self, source: Iterator[Any], upload: _Upload) -> None:
        for count in itertools.count():
            if count >= self._size:
                self.room.get()
            batch = _End() if self.stopped else next(source, _End())
            if self.stopped or isinstance(batch, _End):
                return
            self.ready.put(self._moved(batch, upload))
            del batch  # Free the host's copy before waiting for room in the queue.

    def _moved(self, batch: Any, upload: _Upload) -> Any:
        with on_behalf_of(self._caller):  # The user's line is not on this thread's stack.
            refuse_hidden_arrays("prefetch", tree.leaves(batch))
            return tree.map(lambda leaf: _copied(leaf, self._target, upload), batch)

    def stop(self) -> None:
        self.stopped = True
        if self.process != os.getpid():
            return  # In a forked child, the thread and the source are the parent's.
        self.room.put(None)
        if self.thread is not threading.current_thread() and self.thread.is_alive():
            self.thread.join(_SECONDS_TO_STOP)
            if self.thread.is_alive():
                logging.getLogger("abstract_api").warning(
                    "prefetch: the source is still busy %g seconds after it was told to stop. "
                    "Its thread will end when it returns.",
                    _SECONDS_TO_STOP,
                )
        with contextlib.suppress(Empty):
            while True:
                self.ready.get_nowait()
        self.ready.put(_End())  # This wakes a consumer in another thread.
        error, self._closing_error = self._closing_error, None
        if error is not None:
            raise error


def _copied(leaf: Any, target: ImmediateContext, upload: _Upload) -> Any:
    """An array or a tensor in new memory on `target`, as the source may write to its own again."""
    if is_not_numeric(leaf):
        return leaf.copy()
    array = as_array(leaf)
    if array is None:
        return leaf
    if isinstance(array, Tensor):
        if not isa(array.handle.context, ImmediateContext):
            # An op on it would be recorded by the caller's transform, from the wrong thread.
            array = wrap(array.handle.value("prefetch", export=True))
        if array.device is target:
            return COPY(array)
    try:
        return by_way_of_host(array, upload)
    except PackedError:
        raise PackedError(
            f"prefetch: a batch is packed on a context other than {target}. Give its own as "
            "`device`."
        ) from None
