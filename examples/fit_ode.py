"""Fit the rates of predators and prey to noisy counts, through an adaptive ODE solver."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track

import abstract_api as ab
from abstract_api import Tensor, random

TRUTH = {"rates": [1.1, 0.4, 0.4, 0.1], "start": [10.0, 2.0]}
NOISE, STARTS, TOLERANCE, MOST_STEPS = 0.1, 8, 1e-7, 2000
Params = dict[str, Tensor]


class State(NamedTuple):
    t: Any
    y: Tensor
    proposed: Any  # The length of the next step.
    steps: Any


def lotka_volterra(rates: Tensor, logs: Tensor) -> Tensor:
    """How fast the logarithms of the numbers of prey and predators change."""
    (births, predation, deaths, growth), (prey, predators) = rates, ab.exp(logs)
    return ab.stack([births - predation * predators, growth * prey - deaths])


def solve(f: Callable[[Tensor], Tensor], start: Tensor, times: Tensor) -> Tensor:
    """The solution at `times`, from 0, by Bogacki and Shampine's method. NaN if it is too stiff."""

    def attempt(end: Tensor, state: State) -> State:
        t, y, proposed, steps = state
        h, k1 = ab.minimum(proposed, end - t), f(y)
        k2 = f(y + h / 2 * k1)
        k3 = f(y + 3 * h / 4 * k2)
        new = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
        error = ab.stop_gradient(h * abs(-5 * k1 + 6 * k2 + 8 * k3 - 9 * f(new)).max() / 72)
        is_good, factor = error <= TOLERANCE, (0.9 * (TOLERANCE / error) ** (1 / 3)).clip(0.2, 5)
        t = ab.where(is_good, ab.where(h < proposed, end, t + h), t)
        return State(
            t,
            ab.where(is_good, new, y),
            ab.where(is_good & (h < proposed), proposed, h * factor),
            steps + 1,
        )

    def advance(state: State, end: Tensor) -> tuple[State, Tensor]:
        state = state._replace(steps=ab.asarray(0))
        state = ab.while_loop(
            lambda s: (s.t < end) & (s.steps < MOST_STEPS), partial(attempt, end), state
        )
        return state, ab.where(state.t < end, ab.nan, state.y)

    solution: Tensor = ab.scan(advance, State(0.0, start, 0.1, 0), times)[1]
    return solution


def predict(params: Params, times: Tensor) -> Tensor:
    """The parameters and the results are all logarithms, which keeps the numbers positive."""
    return solve(partial(lotka_volterra, ab.exp(params["rates"])), params["start"], times)


@ab.jit
def fit(guess: Params, times: Tensor, observed: Tensor) -> tuple[Params, Tensor]:
    """The optimiser, the solver and its gradient are compiled together."""
    found = ab.optim.lbfgs(
        lambda p: ab.nn.mse_loss(predict(p, times), observed), guess, max_steps=100
    )
    return found.params, found.value


def plot(path: str, params: Params, times: Tensor, observed: Tensor) -> None:
    figure, grid = Figure(figsize=(7, 3.5), layout="constrained"), ab.linspace(0, times[-1], 300)
    axes, curves = figure.subplots(), np.exp(predict(params, grid))
    for i, name in enumerate(["prey", "predators"]):
        axes.plot(np.asarray(times), np.exp(observed[:, i]), "o", color=f"C{i}", markersize=4)
        axes.plot(np.asarray(grid), curves[:, i], color=f"C{i}", label=name)
    axes.set(xlabel="time", ylabel="number", title="Counts, and the fitted solution")
    axes.legend()
    figure.savefig(path, dpi=150)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--plot", default="fit_ode.png")
    given = parser.parse_args(argv)
    with ab.context(given.backend), ab.default_dtype(ab.float64):
        times, (noise, *keys) = ab.linspace(0, 15, 40), random.split(random.key(0), 1 + STARTS)
        observed = predict({name: ab.log(values) for name, values in TRUTH.items()}, times)
        observed = observed + NOISE * random.normal(noise, observed.shape)
        # The loss has local minima, so the best of several starts is kept.
        guesses = [{"rates": random.normal(key, 4) / 2 - 1, "start": observed[0]} for key in keys]
        fits = [
            fit(g, times, observed) for g in track(guesses, "Fitting", console=Console(stderr=True))
        ]
        params, loss = fits[int(ab.nanargmin([loss for _, loss in fits]))]
        plot(given.plot, params, times, observed)
    for name, truth in TRUTH.items():
        print(f"{name}: {np.exp(params[name]).round(3).tolist()}, and in truth {truth}")
    print(
        f"The residual is {ab.sqrt(loss):.3f}, and the noise {NOISE}. The plot is in {given.plot}."
    )


if __name__ == "__main__":
    main()
