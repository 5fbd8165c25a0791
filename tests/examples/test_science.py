"""examples/hmc.py against a posterior summed on a grid, and examples/fit_ode.py against SciPy."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from scipy import integrate, stats

import abstract_api as ab


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


def test_hmc_draws_from_the_posterior(example, tmp_path, capsys):
    hmc = example("hmc")
    hmc.main(["--plot", str(tmp_path / "plot.png")])
    found = [
        line.split(":")[1].replace(",", "").split()[:3:2]
        for line in capsys.readouterr().out.splitlines()[:3]
    ]
    means, deviations = np.array(found, float).T
    with ab.default_dtype(ab.float64):
        x, y = map(np.asarray, hmc.simulate(ab.random.key(0)))
    grid = np.stack(
        np.meshgrid(*np.linspace(means - 5 * deviations, means + 5 * deviations, 15).T), -1
    ).reshape(-1, 3, 1)
    r, mean = np.exp(grid[:, 2]), np.exp(grid[:, 0] + grid[:, 1] * x)
    logs = stats.nbinom.logpmf(y, r, r / (r + mean)).sum(1) + stats.norm.logpdf(grid, 0, 3).sum(
        (1, 2)
    )
    weights = np.exp(logs - logs.max())
    assert np.all(abs(np.average(grid[..., 0], 0, weights) - means) < 0.2 * deviations)
    np.testing.assert_allclose(
        deviations, np.sqrt(np.cov(grid[..., 0].T, aweights=weights, ddof=0).diagonal()), 0.15
    )
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_ode_is_solved_and_its_rates_are_found(example, tmp_path, capsys):
    ode, times = example("fit_ode"), np.linspace(0, 15, 9)
    (a, b, c, d), start = ode.TRUTH.values()
    expected = integrate.odeint(
        lambda y, t: [y[0] * (a - b * y[1]), y[1] * (d * y[0] - c)], start, times, rtol=1e-11
    )
    with ab.default_dtype(ab.float64):
        found = ode.predict({k: ab.log(v) for k, v in ode.TRUTH.items()}, ab.asarray(times))
    np.testing.assert_allclose(np.exp(found), expected, rtol=1e-4)
    ode.main(["--plot", str(tmp_path / "plot.png"), "--backend", "torch:cpu"])
    rates = capsys.readouterr().out.split("[")[1].split("]")[0].split(",")
    np.testing.assert_allclose(np.array(rates, float), [a, b, c, d], rtol=0.1)
    assert (tmp_path / "plot.png").stat().st_size
