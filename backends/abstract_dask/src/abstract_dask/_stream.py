"""The commands of one context, which reach its session in order, a batch at a time.

Any thread queues a command and returns. A coroutine in the client's event loop sends what has
gathered, so a loop of small ops costs one task for each round trip, and not one for each op.
"""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import contextlib
import itertools
import logging
import math
import pickle
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakSet

from abstract_api.backend import new_lock
from abstract_api.backend.tracing import user_line
from abstract_api.errors import BackendError, Error
from abstract_dask._commands import (
    Call,
    Command,
    Execute,
    Export,
    Failure,
    Free,
    Import,
    Reply,
    Spoil,
    Synchronize,
)
from abstract_dask._link import POLL_SECONDS, Link, carry, watched
from abstract_dask._session import run_batch

# How long a command waits for company, such as the read of its result. A `Free` is in no hurry.
_LINGER_SECONDS, _FREE_LINGER_SECONDS = 0.002, 0.1
# With more than this unsent, the program waits for the worker.
_MOST_COMMANDS, _MOST_BYTES = 8192, 16 << 20
# The scheduler keeps a copy of a task's arguments.
_LARGEST_TASK_BYTES = 1 << 18
# Finished tasks are released together, since each message takes the processor from the next step.
_RELEASE_SECONDS = 0.5
_EXIT_SECONDS = 5

numbers = itertools.count()
"""For values, functions and parcels. No two in this process have the same."""
_streams: WeakSet[Stream] = WeakSet()
_streams_lock = new_lock()
_unraised: dict[str, tuple[str, Failure]] = {}
"""The errors that the program has yet to hear of, by token, each with the key of its session."""


class RemoteValue:
    """An array or a function on a worker, which frees it once this has been dropped."""

    __slots__ = ("number", "stream")

    def __init__(self, stream: Stream) -> None:
        self.stream, self.number = stream, next(numbers)

    def __del__(self) -> None:
        self.stream.free(self.number)

    def __reduce__(self) -> Any:
        raise TypeError("a remote array cannot be copied or pickled by itself")


@dataclass(eq=False)
class _Move:
    """A parcel on its way. The target's commands wait behind it until it has `arrived`."""

    source: Link
    target: Link
    parcel: int
    arrived: concurrent.futures.Future[Error | None] = field(
        default_factory=concurrent.futures.Future
    )


class _Entry(NamedTuple):
    command: Command
    size: int = 0
    move: _Move | None = None
    answer: concurrent.futures.Future[Any] | None = None


class Stream:
    """The queue of commands for the session of `link`."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._queue: deque[_Entry] = deque()
        self._lock = new_lock()
        self._unsent_bytes = 0
        self._has_work = False
        """Whether a command has been queued that nobody has waited for."""
        self._linger = math.inf
        """The shortest wait that a queued command has asked for."""
        # Only the event loop touches the rest.
        self._batches = itertools.count()
        self._timer: asyncio.TimerHandle | None = None
        self._is_due = False
        self._sender: asyncio.Task[None] | None = None
        self._carriers: set[asyncio.Task[None]] = set()
        self._finished: list[object] = []
        with _streams_lock:
            _streams.add(self)

    def put(self, command: Command, size: int = 0, move: _Move | None = None) -> None:
        """Queue a command that holds `size` bytes."""
        self.link.check()
        while len(self._queue) > _MOST_COMMANDS or self._unsent_bytes > _MOST_BYTES:
            time.sleep(_LINGER_SECONDS)
            self.link.probe()
        if size:
            self._count_bytes(size)
        self._append(_Entry(command, size, move), _LINGER_SECONDS)
        self._has_work = True

    def free(self, number: int) -> None:
        """The collector may call this in any thread at any time, so it takes no lock."""
        if not self.link.is_lost:
            self._append(_Entry(Free(number)), _FREE_LINGER_SECONDS)

    def ask(self, command: Command) -> Any:
        """What a command gives. Any error of an earlier one is raised instead, once."""
        answer = self._put_question(command)
        found = self.link.wait(answer)
        self.raise_errors(found if type(found) is Failure else None)
        return found

    def synchronize(self) -> None:
        """Wait for all that has been queued.

        A lost session raises only for work that nobody has waited for, and not once its client has
        been closed. Otherwise it would spoil `ab.synchronize` for the other contexts.
        """
        if not self.link.is_lost or (self._has_work and not self.link.is_closed):
            self.ask(Synchronize(str(user_line())))
        self.raise_errors()

    def flush(self) -> concurrent.futures.Future[Any] | None:
        """Send what is queued now. The future, if there is work, is done when that has run."""
        if self._has_work and not self.link.is_lost:
            return self._put_question(Synchronize("at the end"))
        return None

    def _put_question(self, command: Command) -> concurrent.futures.Future[Any]:
        self._has_work = False
        self.link.check()
        answer: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._append(_Entry(command, answer=answer), 0)
        return answer

    def raise_errors(self, failure: Failure | None = None) -> None:
        """Raise `failure`, or else the first error not yet raised. The others become its notes."""
        if failure is None and not _unraised:
            return
        tokens = [token for token, (key, _) in list(_unraised.items()) if key == self.link.key]
        others = [found[1] for token in tokens if (found := _unraised.pop(token, None))]
        if (first := failure or next(iter(others), None)) is None:
            return
        _unraised.pop(first.token, None)  # It may have arisen on another worker.
        error, others = first.error(), [x for x in others if x.token != first.token]
        for other in others[:3]:
            error.add_note(f"There was also {other.error()!r}")
        if len(others) > 3:
            error.add_note(f"There were {len(others) - 3} more errors.")
        raise error

    def export(self, value: RemoteValue, target: Link, parcel: int) -> _Move:
        """Send a value to another session, once it has been computed."""
        move = _Move(self.link, target, parcel)
        self.put(Export(value.number, parcel, str(user_line())), move=move)
        return move

    def move_here(self, value: RemoteValue) -> RemoteValue:
        """A copy of another stream's value."""
        self.link.check()
        copy = RemoteValue(self)
        move = value.stream.export(value, self.link, copy.number)
        self.put(Import(copy.number, str(user_line())), move=move)
        return copy

    def _count_bytes(self, change: int) -> None:
        with self._lock:
            self._unsent_bytes += change

    def _append(self, entry: _Entry, linger: float) -> None:
        self._queue.append(entry)
        if linger < self._linger:
            self._linger = linger
            with contextlib.suppress(RuntimeError):  # The client has closed its loop.
                self.link.loop.call_soon_threadsafe(self._send_after, linger)

    # In the event loop

    def _send_after(self, seconds: float) -> None:
        loop = self.link.loop
        if self._timer is not None:
            if self._timer.when() <= loop.time() + seconds:
                return
            self._timer.cancel()
        self._timer = loop.call_later(seconds, self._start_sending)

    def _start_sending(self) -> None:
        self._timer, self._is_due = None, True
        if self._sender is None:
            self._sender = self.link.loop.create_task(self._send_all())

    async def _send_all(self) -> None:
        try:
            while self._is_due:
                self._is_due, self._linger = False, math.inf
                remaining = len(self._queue)
                while remaining:
                    batch = await self._next_batch(remaining)
                    remaining -= len(batch)
                    await self._send(batch)
                    del batch
        except Exception as error:  # Nobody can tell how much of the batch has run.
            self.link.lose(str(error))
            self._queue.clear()
        finally:
            self._sender = None

    async def _next_batch(self, most: int) -> list[_Entry]:
        """It ends with a question, or before a parcel that may be waiting for this very batch."""
        batch: list[_Entry] = []
        while len(batch) < most and not (batch and batch[-1].answer):
            command, _, move, _ = entry = self._queue[0]
            if move and isinstance(command, Import):
                if batch and not move.arrived.done():
                    break
                if error := await self._arrival(move):
                    failure = Failure.of(error, f"{command.line}: to_device")
                    _unraised[failure.token] = self.link.key, failure
                    entry = _Entry(Spoil(command.output, failure))
            batch.append(entry)
            self._queue.popleft()
        return batch

    async def _arrival(self, move: _Move) -> Error | None:
        if not move.arrived.done():
            arrived = asyncio.wrap_future(move.arrived)
            while (await asyncio.wait([arrived], timeout=POLL_SECONDS))[1]:
                self.link.probe()
                try:
                    move.source.probe()
                except BackendError as error:
                    return error
        return move.arrived.result()

    async def _send(self, batch: list[_Entry]) -> None:
        self.link.check()
        reply: Reply = pickle.loads(await watched(self._run(batch), self.link))
        self.link.heard()
        self._count_bytes(-sum(entry.size for entry in batch))
        for failure in reply.failures:
            _unraised[failure.token] = self.link.key, failure
        by_target: defaultdict[Link, list[_Move]] = defaultdict(list)
        for command, _, move, _ in batch:
            if move and isinstance(command, Export):
                by_target[move.target].append(move)
        for target, moves in by_target.items():
            carrier = self.link.loop.create_task(self._carry(target, moves))
            self._carriers.add(carrier)  # The loop refers to its tasks only weakly.
            carrier.add_done_callback(self._carriers.discard)
        if answer := batch[-1].answer:
            answer.set_result(reply.answer)

    async def _run(self, batch: list[_Entry]) -> Any:
        """What computes is a task, so that it takes one of the worker's threads like other work."""
        link, number = self.link, next(self._batches)
        commands = [entry.command for entry in batch]
        data = pickle.dumps(commands, pickle.HIGHEST_PROTOCOL)
        if not any(type(command) in (Execute, Call) for command in commands):
            return await link.actor.run(number, data)
        if is_large := len(data) > _LARGEST_TASK_BYTES:
            await link.actor.hold(data)
        task = link.submit(run_batch, number, None if is_large else data)
        try:
            while (reply := await link.actor.reply()) is None:
                if task.status in ("error", "cancelled"):
                    await task  # It raises the reason.
            return reply
        finally:
            if not self._finished:  # Dask releases a task when its future is dropped.
                link.loop.call_later(_RELEASE_SECONDS, self._finished.clear)
            self._finished.append(task)

    async def _carry(self, target: Link, moves: list[_Move]) -> None:
        fault = None
        try:
            await watched(carry(self.link, target, [x.parcel for x in moves]), self.link, target)
        except Error as error:
            fault = error
        for move in moves:
            if fault:
                self.free(move.parcel)
            move.arrived.set_result(fault)


def finish(client: object = None) -> None:
    """Give the queued work of `client`, or of all, a moment to end and show its errors."""
    with _streams_lock:
        streams = [x for x in _streams if client in (None, x.link.client)]
    concurrent.futures.wait([x for stream in streams if (x := stream.flush())], _EXIT_SECONDS)


@atexit.register
def _report_unraised() -> None:
    finish()
    for _, failure in list(_unraised.values()):
        logging.getLogger(__package__).error("No read raised this error: %r", failure.error())
