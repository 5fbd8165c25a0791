"""The check that two contestants computed the same thing."""

from __future__ import annotations

import numpy as np

from harness.rows import Pair, Results


class Disagreement(Exception):
    """Two contestants gave different results, so their times cannot be compared."""


def check_agreement(pair: Pair, ours: Results, theirs: Results, tolerance: float) -> None:
    """Raise unless each result has the peer's shape, and is within `tolerance` of its norm."""
    who = f"ours on {pair.ours} and {pair.peer}"
    if not ours or ours.keys() != theirs.keys():
        raise Disagreement(f"{who} report {sorted(ours)} and {sorted(theirs)}")
    for name in ours:
        a, b = (np.asarray(side[name]).astype(np.float64) for side in (ours, theirs))
        if a.shape != b.shape:
            raise Disagreement(f"{who} give {name} the shapes {a.shape} and {b.shape}")
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise Disagreement(f"{who} cannot be compared, as {name} is not finite")
        distance, norm = np.linalg.norm(a - b), np.linalg.norm(b)
        if distance > tolerance * norm:
            raise Disagreement(
                f"{who} differ in {name} by {distance:.3g}, over {tolerance:g} of its norm, "
                f"{norm:.3g}"
            )
