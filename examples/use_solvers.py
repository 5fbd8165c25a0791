"""Call examples/solvers.py from NumPy, torch and JAX, each with its own functions and gradients."""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Sequence

import numpy as np

from solvers import newton, odeint


def with_numpy() -> None:
    root = newton(lambda x: np.cos(x) - 2 * x, np.zeros(1))
    print(f"numpy: cos(x) = 2x at x = {root[0]:.4f}")
    path = odeint(lambda t, y: np.array([y[1], -y[0]]), np.array([1.0, 0]), np.linspace(0, 1, 11))
    print(f"numpy: a spring is at {path[-1, 0]:.4f} after a second")


def with_torch() -> None:
    import torch

    a = torch.tensor(2.0, requires_grad=True)
    root = newton(lambda x: torch.cos(x) - a * x, torch.zeros(1))
    root.sum().backward()
    print(f"torch: cos(x) = ax at x = {root.item():.4f}, and dx/da = {a.grad:.4f}")

    # A neural ODE: the right-hand side is a module, which learns to halve its state.
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    optimiser = torch.optim.SGD(layer.parameters(), lr=1.0)
    for _ in range(12):
        optimiser.zero_grad()
        path = odeint(lambda t, y: layer(y), torch.ones(1), torch.linspace(0, 1, 5))
        ((path[-1] - 0.5) ** 2).sum().backward()
        optimiser.step()
    print(f"torch: the rate that halves in a second is {layer.weight.item():.2f}")


def with_jax() -> None:
    import jax
    import jax.numpy as jnp

    def root(a: jax.Array) -> jax.Array:
        return newton(lambda x: jnp.cos(x) - a * x, jnp.zeros(1))[0]

    roots, slopes = jax.jit(jax.vmap(jax.value_and_grad(root)))(jnp.array([1.0, 2.0]))
    for a, x, slope in zip((1, 2), roots, slopes, strict=True):
        print(f"jax: cos(x) = {a}x at x = {x:.4f}, and dx/da = {slope:.4f}")


CALLERS = {"numpy": with_numpy, "torch": with_torch, "jax": with_jax}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--caller", choices=CALLERS, help="by default, all that are installed")
    chosen = parser.parse_args(argv).caller
    for name in [chosen] if chosen else filter(importlib.util.find_spec, CALLERS):
        CALLERS[name]()


if __name__ == "__main__":
    main()
