"""Runs a row: its contestants are checked against each other, and then take turns.

The threads of OpenBLAS, OpenMP and XLA spin for a while after their work, on cores that the next
contestant needs. So a turn starts once the process is idle, and with untimed calls that wake the
contestant's own threads and refill the caches. The order is shuffled in each round, so that no one
always follows the same rival.
"""

from __future__ import annotations

import gc
import math
import random
import time
from collections.abc import Mapping
from typing import TypeVar

from harness.agreement import check_agreement
from harness.figures import Figure, summarise
from harness.rows import Contestant, Row

Name = TypeVar("Name")

CHECKED_CALLS = 3
"""More than one, so that the state which a step hands to the next is checked too."""
WARM_UP_SHARE = 0.25
NAP_SECONDS, MOST_NAPS = 0.02, 25


def run(row: Row) -> list[Figure]:
    """A figure for each of the row's pairs. Raises `Disagreement` before anything is timed."""
    costs = take_turns(checked_contestants(row), row.rounds, row.turn_seconds)
    return [summarise(row, p, costs["ours", p.ours], costs["peer", p.peer]) for p in row.pairs]


def checked_contestants(row: Row) -> dict[tuple[str, str], Contestant]:
    """The contestants by side and name, after checking that each pair agrees."""
    entries = {("ours", pair.ours): row.ours[pair.ours] for pair in row.pairs}
    entries |= {("peer", pair.peer): row.peers[pair.peer] for pair in row.pairs}
    contestants = {name: entry() for name, entry in entries.items()}
    for contestant in contestants.values():
        contestant.measure(1 if row.turn_seconds is None else CHECKED_CALLS)
    results = {name: contestant.results() for name, contestant in contestants.items()}
    for pair in row.pairs:
        check_agreement(pair, results["ours", pair.ours], results["peer", pair.peer], row.tolerance)
    return contestants


def take_turns(
    contestants: Mapping[Name, Contestant], rounds: int, seconds: float | None
) -> dict[Name, list[float]]:
    """The cost of one call of each contestant, in each round."""
    # Otherwise whoever sets off a full collection pays for searching every library's objects.
    gc.collect()
    gc.freeze()
    counts = {name: calls_in(seconds, contestant) for name, contestant in contestants.items()}
    costs: dict[Name, list[float]] = {name: [] for name in contestants}
    source = random.Random(0)
    for _ in range(rounds):
        for name in source.sample(list(contestants), len(contestants)):
            measure, count = contestants[name].measure, counts[name]
            settle()
            if seconds is not None:
                measure(math.ceil(count * WARM_UP_SHARE))
            costs[name].append(measure(count) / count)
    return costs


def calls_in(seconds: float | None, contestant: Contestant) -> int:
    """How many calls fill a turn."""
    if seconds is None:
        return 1
    settle()
    count = 1
    while (spent := contestant.measure(count)) < seconds / 2:
        count *= 2
    return math.ceil(count * seconds / spent)


def settle() -> None:
    """Sleep until no thread of this process is using a core."""
    for _ in range(MOST_NAPS):
        before = time.process_time()
        time.sleep(NAP_SECONDS)
        if time.process_time() - before < NAP_SECONDS / 10:
            return
