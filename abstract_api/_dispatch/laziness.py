"""When a lazy backend's arrays are evaluated: before one becomes a tensor, and in long loops.

So a tensor never holds the history of its inputs, any thread may read it, and a clock means what
it says. Laziness is left to work inside compiled code.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

TURNS_BETWEEN_EVALUATIONS = 32
Evaluate = Callable[[Sequence[Any]], None]


class _LazyState(threading.local):
    is_traced = False
    """Whether a backend's own compiler is tracing kernels, whose results have no values."""
    is_postponed = False
    """Whether the results of ops are on their way into another's, which will be evaluated."""


lazy_state = _LazyState()


def evaluating(
    evaluate: Evaluate | None, function: Callable[..., Any], multiple: bool = True
) -> Callable[..., Any]:
    """`function`, followed by a context's `evaluate` of its results, if it has one."""
    if evaluate is None:
        return function

    def run(*arrays: Any, **options: Any) -> Any:
        results = function(*arrays, **options)
        if not (lazy_state.is_traced or lazy_state.is_postponed):
            evaluate(results if multiple else [results])
        return results

    return run


def evaluated_once(evaluate: Evaluate, decompose: Callable[[], Any]) -> Any:
    """The handles that `decompose` gives, evaluated together and not op by op."""
    state = lazy_state
    before, state.is_postponed = state.is_postponed, True
    try:
        handles = decompose()
    finally:
        state.is_postponed = before
    evaluating(evaluate, lambda: [handle.native for handle in handles])()
    return handles
