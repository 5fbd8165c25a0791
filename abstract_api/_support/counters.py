"""The counters that `ab.monitoring` reads. They are always on, and exact under threads.

`COUNTER.add(amount, *labels)` suits most callers. A hot path keeps a `Ticker` and calls `next` on
it, which is atomic and runs no Python code.
"""

from __future__ import annotations

import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

from abstract_api._support.locks import new_lock

Labels = tuple[str, ...]
Ticker = Iterator[None]

HOST = "host"
RANKS = "ranks"
"""The other processes of a collective."""
IN_TRANSIT: ContextVar[bool] = ContextVar("abstract_api.in_transit", default=False)
"""Whether bytes are passing through the host, on a move that is counted as a whole."""

COUNTERS: dict[str, Counter] = {}
_MAX_SERIES = 10_000
_MIN_TO_SWEEP = 256


def _new_ticker() -> Ticker:
    return itertools.repeat(None, sys.maxsize)


def _ticks(ticker: Ticker) -> int:
    return sys.maxsize - operator.length_hint(ticker)


class _Bundle(NamedTuple):
    owner: weakref.ref[object]
    read: Callable[[], int]
    amounts: Mapping[Labels, int]


class Counter:
    """A count that only grows, for each combination of its labels' values."""

    def __init__(self, name: str, *labels: str) -> None:
        self.labels = labels
        self._lock = new_lock()
        self._totals: dict[Labels, int] = {}
        self._tickers: dict[Labels, Ticker] = {}
        self._bundles: list[_Bundle] = []
        self._sweep_at = _MIN_TO_SWEEP
        COUNTERS[name] = self

    def add(self, amount: int, *labels: str) -> None:
        """Add `amount` under these values of the labels."""
        with self._lock:
            if labels not in self._totals:
                labels = self._admit(labels)
            self._totals[labels] += amount

    def ticker(self, *labels: str) -> Ticker:
        """An iterator, each step of which adds 1."""
        with self._lock:
            return self._tickers.setdefault(self._admit(labels), _new_ticker())

    def bundle(
        self, owner: object, amounts: Mapping[Labels, int], count: Callable[[], int] | None = None
    ) -> Ticker:
        """An iterator, each step of which adds all of `amounts`, for as long as `owner` lives.

        If the steps are counted elsewhere, `count` reads them.
        """
        ticker = _new_ticker()
        with self._lock:
            if len(self._bundles) >= self._sweep_at:
                self._sweep()
            self._bundles.append(
                _Bundle(weakref.ref(owner), count or partial(_ticks, ticker), amounts)
            )
        return ticker

    def values(self) -> dict[Labels, int]:
        """The counts that are not zero."""
        with self._lock:
            found = self._totals.copy()
            for labels, ticker in self._tickers.copy().items():
                found[labels] += _ticks(ticker)
            for _, count, amounts in self._bundles:
                ticks = count()
                for labels, amount in amounts.items():
                    found[labels] = found.get(labels, 0) + amount * ticks
        return {labels: total for labels, total in found.items() if total}

    def _admit(self, labels: Labels) -> Labels:
        """`labels`, or a stand-in once there are too many, as names that a program makes up can."""
        if labels not in self._totals and len(self._totals) >= _MAX_SERIES:
            labels = ("<other>",) * len(labels)
        self._totals.setdefault(labels, 0)
        return labels

    def _sweep(self) -> None:
        """Settle the bundles whose owners have died. A finalizer could interrupt a reader."""
        bundles, self._bundles = self._bundles, []
        for bundle in bundles:
            if bundle.owner() is not None:
                self._bundles.append(bundle)
                continue
            for labels, amount in bundle.amounts.items():
                self.add(amount * bundle.read(), *labels)
        self._sweep_at = max(2 * len(self._bundles), _MIN_TO_SWEEP)


OPS_RUN = Counter("ops", "backend", "op")
DECOMPOSITIONS = Counter("decompositions", "backend", "op")
TRACES = Counter("traces", "function")
CACHE_HITS = Counter("cache_hits", "function")
COMPILATIONS = Counter("compilations", "backend", "function")
BYTES_MOVED = Counter("bytes_moved", "source", "target")
