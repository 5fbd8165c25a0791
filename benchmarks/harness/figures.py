"""From the costs of each round to a line of the report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.rows import Pair, Row, Unit


@dataclass(frozen=True)
class Figure:
    row: str
    title: str
    ours: str
    peer: str
    limit: float | None
    unit: Unit
    our_cost: float
    peer_cost: float
    ratio: float
    """The median over the rounds of our cost divided by the peer's."""
    quartiles: tuple[float, float]
    bound: float | None = None
    """The seconds that the row's work takes at this machine's measured rates."""

    @property
    def missed(self) -> bool:
        return self.limit is not None and self.ratio > self.limit


def summarise(row: Row, pair: Pair, ours: Sequence[float], theirs: Sequence[float]) -> Figure:
    """Ratios are taken within a round, so that a drift in the machine's speed cancels."""
    low, ratio, high = np.quantile(np.divide(ours, theirs), [0.25, 0.5, 0.75]).tolist()
    costs = float(np.median(ours)), float(np.median(theirs))
    return Figure(row.name, row.title, *pair, row.unit, *costs, ratio, (low, high))
