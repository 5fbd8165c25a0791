"""Sample a Bayesian regression for overdispersed counts by Hamiltonian Monte Carlo."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track

import abstract_api as ab
from abstract_api import Tensor, random
from abstract_api.special import gammaln

NAMES, TRUTH = ("intercept", "slope", "log dispersion"), (1.5, 0.8, 1.6)
CHAINS, LEAPS, BLOCK = 4, 12, 50
Pair = tuple[Tensor, Tensor]


def simulate(key: Tensor, size: int = 200) -> Pair:
    """A negative binomial count is a Poisson count whose mean has gamma noise."""
    keys, shape = random.split(key, 3), np.exp(TRUTH[2])
    x = random.uniform(keys[0], size, minval=-2, maxval=2)
    noise = random.gamma(keys[1], shape, size) / shape
    return x, random.poisson(keys[2], ab.exp(TRUTH[0] + TRUTH[1] * x) * noise)


def log_posterior(theta: Tensor, data: Pair) -> Tensor:
    """Up to a constant. Each parameter has a normal prior with a deviation of 3."""
    (x, y), log_r = data, theta[2]
    log_mean, r = theta[0] + theta[1] * x, ab.exp(log_r)
    logs = (
        gammaln(y + r)
        - gammaln(r)
        + r * log_r
        + y * log_mean
        - (y + r) * ab.logaddexp(log_r, log_mean)
    )
    return logs.sum() - ab.sum(theta**2) / 18


def transition(key: Tensor, theta: Tensor, step: Tensor, data: Pair) -> tuple[Tensor, Tensor]:
    """The chain's next state, and the probability with which a move was accepted."""
    keys = random.split(key, 3)
    momentum = random.normal(keys[0], theta.shape)
    # With one fixed step, a path could always end where it began.
    step = step * random.uniform(keys[1], minval=0.5, maxval=1.5)

    def leap(i: Tensor, state: Pair) -> Pair:
        position = state[0] + step / 2 * state[1]
        momentum = state[1] + step * ab.grad(log_posterior)(position, data)
        return position + step / 2 * momentum, momentum

    def energy(position: Tensor, momentum: Tensor) -> Tensor:
        return momentum @ momentum / 2 - log_posterior(position, data)

    end = ab.fori_loop(0, LEAPS, leap, (theta, momentum))
    chance = ab.nan_to_num(ab.exp(energy(theta, momentum) - energy(*end))).clip(max=1)
    return ab.where(random.bernoulli(keys[2], chance), end[0], theta), chance


@ab.jit
def advance(
    key: Tensor, thetas: Tensor, step: Tensor, tuning: Tensor, data: Pair
) -> tuple[Pair, Pair]:
    """A block of draws for all chains. While `tuning`, the step seeks an acceptance of 0.8."""

    def draw(state: Pair, keys: Tensor) -> tuple[Pair, Pair]:
        thetas, chances = ab.vmap(transition, (0, 0, None, None))(keys, *state, data)
        step = state[1] * ab.where(tuning, ab.exp((chances.mean() - 0.8) / 4), 1)
        return (thetas, step), (thetas, chances)

    return ab.scan(draw, (thetas, step), random.split(key, (BLOCK, CHAINS)))


def sample(key: Tensor, data: Pair, blocks: int) -> tuple[Tensor, Tensor]:
    """Draws as (draws, chains, parameters) and their acceptance, after as many to warm up."""
    state, kept = (ab.zeros((CHAINS, len(NAMES))), ab.asarray(0.01)), []
    for i in track(range(2 * blocks), "Sampling", console=Console(stderr=True)):
        state, found = advance(random.fold_in(key, i), *state, ab.asarray(i < blocks), data)
        kept += [found] * (i >= blocks)
    return ab.concat([draws for draws, _ in kept]), ab.concat([chances for _, chances in kept])


def plot(path: str, data: Pair, draws: Tensor) -> None:
    figure = Figure(figsize=(11, 3), layout="constrained")
    fit, *marginals = figure.subplots(1, 4, width_ratios=[2, 1, 1, 1])
    grid = ab.linspace(-2, 2, 50)
    low, high = np.asarray(
        ab.quantile(ab.exp(draws[:, :1] + draws[:, 1:2] * grid), [0.05, 0.95], 0)
    )
    fit.plot(*map(np.asarray, data), ".", color="gray", label="data")
    fit.fill_between(np.asarray(grid), low, high, label="mean, 90% interval", zorder=3)
    fit.set(xlabel="x", ylabel="count")
    fit.legend()
    for axes, name, truth, column in zip(marginals, NAMES, TRUTH, draws.T, strict=True):
        axes.stairs(*map(np.asarray, ab.histogram(column, 30, density=True)), fill=True)
        axes.axvline(truth, color="black", label="truth")
        axes.set(xlabel=name, yticks=[])
    marginals[-1].legend()
    figure.savefig(path, dpi=150)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--plot", default="hmc.png")
    given = parser.parse_args(argv)
    with ab.context(given.backend), ab.default_dtype(ab.float64):
        data = simulate(random.key(0))
        draws, chances = sample(random.key(1), data, blocks=20)
        draws = draws.flatten(0, 1)
        plot(given.plot, data, draws)
    for name, truth, column in zip(NAMES, TRUTH, draws.T, strict=True):
        print(f"{name:>14}: {column.mean():.3f} +/- {column.std():.3f}, and in truth {truth}")
    print(f"{len(draws)} draws, {chances.mean():.0%} accepted. The plot is in {given.plot}.")


if __name__ == "__main__":
    main()
