"""Using torch's key-value store, whose calls wait for ever if the process that holds it hangs."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_SECONDS_TO_ANSWER = 2.0
"""What a store is given for one call, however little is left of the timeout."""


class TimedStore:
    """A store for one task, which raises RuntimeError if it is silent past `timeout` seconds."""

    def __init__(self, store: Any, timeout: float) -> None:
        self._store = store
        self._deadline = time.monotonic() + timeout

    @property
    def is_late(self) -> bool:
        """Whether the timeout has passed."""
        return time.monotonic() >= self._deadline

    def has(self, key: str) -> bool:
        """Whether `key` is there now."""
        return bool(self._ask(self._store.check, [key]))

    def appears(self, key: str) -> bool:
        """Whether `key` is there before the timeout."""
        # The store's own wait would shut out other threads and Ctrl-C, and it logs its timeouts.
        pause = 0.001
        while not self.has(key):
            if self.is_late:
                return False
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
        return True

    def get(self, key: str) -> bytes:
        """The value of a key that is there."""
        return bytes(self._ask(self._store.get, key))

    def set(self, key: str, value: bytes | str) -> None:
        """Return once the store has the value."""
        self._ask(self._store.set, key, value)
        self.has(key)  # torch's `set` does not wait for an answer.

    def _ask(self, call: Callable[..., Any], *arguments: Any) -> Any:
        answer: Future[Any] = Future()

        def run() -> None:
            try:
                answer.set_result(call(*arguments))
            except BaseException as error:
                answer.set_exception(error)

        # Not a pool, whose threads an exit would wait for.
        thread = threading.Thread(target=run, name="abstract_api.store", daemon=True)
        thread.start()
        thread.join(max(self._deadline - time.monotonic(), _SECONDS_TO_ANSWER))
        if not answer.done():
            raise RuntimeError("the process that holds the store hangs, or cannot be reached")
        return answer.result()
