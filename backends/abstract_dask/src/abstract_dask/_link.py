"""The client's hold on a worker and a session there: reaching them, and noticing their loss.

Dask waits for a missing worker for ever, so nothing here waits without calling `probe`.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from distributed import Actor, Client, Future

from abstract_api.errors import BackendError, WaitError
from abstract_dask._session import Session, is_running, reaches, receive_parcels, send_parcels

POLL_SECONDS = 0.05
_PING_SECONDS = 0.5
_PAUSED = "Dask has kept the worker paused for want of memory"
_T = TypeVar("_T")


class Link:
    """A session on the worker at `address`. It lives while any client holds its `anchor`."""

    def __init__(
        self,
        client: Client,
        scheduler: str,
        address: str,
        timeout: float,
        anchor: Future | None = None,
    ) -> None:
        self.scheduler = scheduler
        """The scheduler's id, which tells one cluster from another."""
        self.client, self.address, self.timeout = client, address, timeout
        self.loop: asyncio.AbstractEventLoop = client.loop.asyncio_loop
        if anchor is None:
            key = f"abstract_dask-session-{uuid.uuid4().hex}"
            anchor = client.submit(Session, key, key=key, workers=[address], actor=True)
        self.anchor = anchor
        self.key: str = anchor.key
        with client.as_current():
            self.actor = Actor(Session, address, self.key)
        self._fault: str | None = None
        self._ping: concurrent.futures.Future[None] | None = None
        self._pinged_at = self._probed_at = 0.0
        self._silent_seconds = 0.0
        self._silence = ""
        """What has gone unanswered, if anything."""

    @property
    def is_closed(self) -> bool:
        """Whether the client has ended."""
        return self.client.status in ("closing", "closed")

    @property
    def is_lost(self) -> bool:
        """Whether the session is known to have gone. It never comes back."""
        if self._fault is None:
            if self.is_closed:
                self._fault = "the client has been closed, or has lost its scheduler"
            elif self.client.status != "running":
                self._fault = "the client has lost its scheduler"
            elif self.anchor.status not in ("pending", "finished"):
                self._fault = "the worker has gone, or the cluster was restarted"
        return self._fault is not None

    def lose(self, fault: str) -> None:
        """Give the session up, for this reason unless a better one is known."""
        if not self.is_lost:
            self._fault = fault

    def check(self) -> None:
        """Raise if it is lost."""
        if self.is_lost:
            raise BackendError(
                f"the tensors on {self.address} are lost: {self._fault}. They are never computed "
                "again. Get a new context from abstract_dask.remote, and restore them from a "
                "checkpoint."
            )

    def probe(self) -> None:
        """`check`, for whoever is waiting. It also finds out whether both ends still answer."""
        now = time.monotonic()
        if self._silence:
            # A long gap means that this process was held up, which is not the other end's fault.
            self._silent_seconds += min(now - self._probed_at, _PING_SECONDS)
            if self._silent_seconds > self.timeout:
                self.lose(f"{self._silence} for {self.timeout:g} s, the context's timeout")
        self._probed_at = now
        self.check()
        if (self._ping is None or self._ping.done()) and now - self._pinged_at > _PING_SECONDS:
            self._pinged_at = now
            self._silence = self._silence or "the scheduler has not answered"
            self._ping = asyncio.run_coroutine_threadsafe(self._ask(), self.loop)

    def heard(self) -> None:
        """Note a sign of life."""
        self._silent_seconds, self._silence = 0.0, ""

    async def _ask(self) -> None:
        await self.client.scheduler.identity(n_workers=0)
        if self._silence != _PAUSED:
            self._silence = "the worker has not answered"
        if self.anchor.status == "pending":  # The session may be queued behind other tasks.
            is_working = (await self.client.run(is_running, workers=[self.address]))[self.address]
        else:
            is_working = await self.actor.is_working()
        if is_working:
            self.heard()
        else:
            self._silence = _PAUSED

    async def started(self) -> None:
        """Wait until the session exists."""
        while self.anchor.status == "pending":
            await asyncio.sleep(0.002)
        self.check()

    def submit(self, task: Callable[..., object], *args: Any) -> Future:
        """Have the worker run `task(key, *args)`."""
        return self.client.submit(
            task, self.key, *args, workers=[self.address], pure=False, retries=0
        )

    def wait(self, future: concurrent.futures.Future[_T], *others: Link) -> _T:
        """The result of `future`, in a thread of the user's."""
        while concurrent.futures.wait([future], POLL_SECONDS).not_done:
            for link in (self, *others):
                link.probe()
        if future.cancelled():  # Closing a client cancels what its event loop was running.
            self.lose("the client has been closed")
            self.check()
        return future.result()

    def run(self, work: Callable[[], Awaitable[_T]], *others: Link) -> _T:
        """`await work()` in the client's event loop, for a thread of the user's."""

        async def start() -> _T:
            return await watched(work(), self, *others)

        self.check()
        return self.wait(asyncio.run_coroutine_threadsafe(start(), self.loop), *others)


async def watched(work: Awaitable[_T], *links: Link) -> _T:
    """The result of `work`, which is given up if one of `links` is lost."""
    task = asyncio.ensure_future(work)
    try:
        while (await asyncio.wait([task], timeout=POLL_SECONDS))[1]:
            for link in links:
                link.probe()
        if not task.cancelled() and task.exception() is None:
            return task.result()
        # A broken connection is often noticed before the scheduler says why.
        await asyncio.sleep(4 * POLL_SECONDS)
        for link in links:
            link.check()
        raise _usual(BackendError("it was cancelled") if task.cancelled() else task.exception())
    finally:
        task.cancel()


def _usual(error: BaseException | None) -> BaseException:
    if isinstance(error, BackendError):
        return error
    return BackendError(f"Dask raised {type(error).__name__}: {error}")


async def carry(
    source: Link, target: Link, numbers: Sequence[int], published: Sequence[int] | None = None
) -> None:
    """Have Dask take parcels from worker to worker.

    They keep their `numbers`. If they are `published` ones, copies of those get the `numbers`.
    """
    keep = published is not None
    sent = source.submit(send_parcels, published if keep else numbers, keep)
    # A future belongs to one client, and the target's may be another.
    received = source.client.submit(
        receive_parcels, target.key, numbers, sent, workers=[target.address], pure=False, retries=0
    )
    waits = asyncio.ensure_future(received), asyncio.ensure_future(_watch_route(source, target))
    try:
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)
    finally:  # An error's traceback would keep them, waiting for a worker that has gone.
        for wait in waits:
            wait.cancel()
        sent.release()
        received.release()


async def _watch_route(source: Link, target: Link) -> None:
    """Raise once `target` cannot reach `source`. Dask would try to fetch from it for ever."""
    seconds = max(source.timeout, target.timeout)
    while True:
        await asyncio.sleep(_PING_SECONDS)
        found = await source.client.run(reaches, source.address, seconds, workers=[target.address])
        if not found[target.address]:
            raise BackendError(
                f"the worker at {target.address} has not reached the one at {source.address} for "
                f"{seconds:g} s. Let them connect to each other, or move the tensor to a local "
                "device first."
            )


def within(
    timeout: float, client: Client, whom: str, work: Callable[[], Coroutine[Any, Any, _T]]
) -> _T:
    """`await work()` in the client's event loop, for a question that `whom` answers at once."""
    if client.status != "running":
        raise BackendError(f"the client is {client.status}, and has no scheduler")
    future = asyncio.run_coroutine_threadsafe(work(), client.loop.asyncio_loop)
    if concurrent.futures.wait([future], timeout).not_done:
        future.cancel()
        raise WaitError(f"{whom} has not answered for {timeout:g} s")
    try:
        return future.result()
    except (OSError, concurrent.futures.CancelledError) as error:
        raise BackendError(f"cannot reach {whom}: {error}") from error
