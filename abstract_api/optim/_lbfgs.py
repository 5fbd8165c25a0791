"""L-BFGS, with a line search by bisection for the weak Wolfe conditions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._support.public_paths import pickled
from abstract_api._transforms.autodiff.grad import value_and_grad
from abstract_api._transforms.control.custom_vjp import custom_vjp
from abstract_api._transforms.control.while_loop import repeat_while
from abstract_api.errors import ArgumentError, UnsupportedError
from abstract_api.linalg import vector_norm
from abstract_api.nn._modules.slices import refuse_slices
from abstract_api.optim._arguments import checked_number, checked_steps
from abstract_api.optim._leaves import trained

_T = TypeVar("_T")
_MOST_TRIALS = 40


@pickled
class Minimum(NamedTuple):
    params: Any
    value: Tensor
    steps: Tensor
    converged: Tensor


class _Point(NamedTuple):
    x: Tensor
    value: Tensor
    gradient: Tensor


class _Search(NamedTuple):
    trials: Tensor
    length: Tensor
    shortest: Tensor
    longest: Tensor
    best: _Point


class _Descent(NamedTuple):
    steps: Tensor
    point: _Point
    moves: Tensor
    """The latest steps, newest last. Rows that are not filled yet are zeros, and have no effect."""
    changes: Tensor
    """What each did to the gradient."""
    is_stuck: Tensor


def _line_search(evaluate: Callable[[Tensor], _Point], start: _Point, direction: Tensor) -> _Point:
    """A point that is lower by enough and where the slope has eased; or else the best found."""
    slope = start.gradient @ direction
    # Near a minimum the values differ by rounding alone, and only the slopes can be trusted.
    noise = 4 * xp.finfo(slope.dtype).eps * abs(start.value)

    def trial(search: _Search) -> _Search:
        trials, length, shortest, longest, best = search
        point = evaluate(start.x + length * direction)
        new_slope, rise = point.gradient @ direction, point.value - start.value
        is_lower = (rise <= 1e-4 * length * slope) | ((rise <= noise) & (new_slope <= -0.8 * slope))
        is_lower &= xp.isfinite(point.value + new_slope)
        shortest, longest = (
            xp.where(is_lower, length, shortest),
            xp.where(is_lower, longest, length),
        )
        return _Search(
            xp.where(is_lower & (new_slope >= 0.9 * slope), _MOST_TRIALS, trials + 1),
            xp.where(longest < math.inf, (shortest + longest) / 2, 4 * length),
            shortest,
            longest,
            tree.map(functools.partial(xp.where, is_lower), point, best),
        )

    one = xp.ones_like(slope)
    search = _Search(xp.zeros_like(one, dtype=dt.int64), one, one * 0, one * math.inf, start)
    return repeat_while(lambda search: search.trials < _MOST_TRIALS, trial, search).best  # type: ignore[no-any-return]


def _direction(gradient: Tensor, moves: Tensor, changes: Tensor) -> Tensor:
    """The two-loop recursion: minus the gradient, times an estimate of the inverse Hessian."""
    curvatures = xp.vecdot(moves, changes)
    weights = xp.where(curvatures > 0, 1 / curvatures, 0)
    rows, q, shares = list(zip(moves, changes, weights, strict=True)), -gradient, []
    for move, change, weight in reversed(rows):
        shares.append(weight * (move @ q))
        q = q - shares[-1] * change
    first_length = 1 / vector_norm(gradient)
    q = q * xp.where(curvatures[-1] > 0, curvatures[-1] / (changes[-1] @ changes[-1]), first_length)
    for move, change, weight in rows:
        q = q + (shares.pop() - weight * (change @ q)) * move
    return q


@custom_vjp
def lbfgs_minimum(x: Tensor, gradient: Tensor) -> Tensor:
    """`x`, with no derivative. `gradient` depends on whatever moves the minimum, even if x doesn't.

    The derivative of the search is not that of its goal: after a start at the minimum, it is 0.
    """
    return x


def _refuse_derivative(*_: Any) -> NoReturn:
    raise UnsupportedError(
        "optim.lbfgs: the parameters that it finds have no derivative, though their `value` has. "
        "Pass them through ab.stop_gradient, or give the search a derivative with ab.custom_jvp."
    )


lbfgs_minimum.defvjp(lambda x, gradient: (x, None), _refuse_derivative)


def lbfgs(
    f: Callable[[_T], Tensor],
    params: _T,
    *,
    max_steps: int = 500,
    history: int = 10,
    tolerance: float = 1e-5,
) -> Minimum:
    """Minimise the scalar `f(params)` from this start, giving `(params, value, steps, converged)`.

    It has `converged` if no element of the gradient exceeds `tolerance`. It also stops after
    `max_steps`, or when rounding leaves no way down. `f` must give the same value each time.
    Frozen parameters stay as they are. Under `jit`, the whole search is compiled. A gradient
    may pass through `value`, but not through `params`.
    """
    max_steps, history = (
        checked_steps("lbfgs", "max_steps", max_steps, 0),
        checked_steps("lbfgs", "history", history),
    )
    tolerance = checked_number("lbfgs", "tolerance", tolerance)
    refuse_slices("optim.lbfgs", params, "Give it distributed.gather_model(model).")
    (leaves, structure), varied = tree.flatten(params), trained("lbfgs", params)
    if not varied:
        raise ArgumentError("optim.lbfgs: there is no floating, trainable parameter")
    edges = list(itertools.pairwise([0, *itertools.accumulate(p.size for p in varied.values())]))

    def unflattened(x: Tensor) -> Any:
        pairs = zip(varied.items(), edges, strict=True)
        new = {i: xp.astype(xp.reshape(x[a:b], p.shape), p.dtype) for (i, p), (a, b) in pairs}
        return structure.unflatten(new.get(i, leaf) for i, leaf in enumerate(leaves))

    def evaluate(x: Tensor) -> _Point:
        value, gradient = value_and_grad(
            functools.wraps(f, updated=())(lambda x: f(unflattened(x)))
        )(x)
        return _Point(x, xp.astype(value, x.dtype), gradient)

    def has_converged(point: _Point) -> Tensor:
        return xp.all(abs(point.gradient) <= tolerance) & xp.isfinite(point.value)

    def step(state: _Descent) -> _Descent:
        steps, old, moves, changes, _ = state
        new = _line_search(evaluate, old, _direction(old.gradient, moves, changes))
        move, change = new.x - old.x, new.gradient - old.gradient
        is_convex, has_history = move @ change > 0, xp.any(moves[-1] != 0)
        # If the estimate led nowhere, it is dropped, and the gradient itself gets one try.
        moves, changes = (
            xp.where(is_convex, xp.concat([rows[1:], row[None]]), 0)
            for rows, row in ((moves, move), (changes, change))
        )
        return _Descent(steps + 1, new, moves, changes, xp.all(move == 0) & ~has_history)

    def goes_on(state: _Descent) -> Tensor:
        return (state.steps < max_steps) & ~state.is_stuck & ~has_converged(state.point)

    start = evaluate(xp.concat([xp.flatten(widened(p)) for p in varied.values()]))
    rows = xp.zeros((history, start.x.size), dtype=start.x.dtype, device=start.x.device)
    no = xp.zeros_like(start.value, dtype=dt.bool)
    steps, point, *_ = repeat_while(
        goes_on, step, _Descent(xp.astype(no, dt.int64), start, rows, rows, no)
    )
    found = unflattened(lbfgs_minimum(point.x, point.gradient))
    return Minimum(found, point.value, steps, has_converged(point))
