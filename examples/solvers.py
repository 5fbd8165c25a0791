"""A small library of solvers, written once. Its users bring NumPy, torch or JAX, and not tensors.

examples/use_solvers.py calls it from all three.
"""

from __future__ import annotations

from collections.abc import Callable

import abstract_api as ab
from abstract_api import Tensor


@ab.interop.native
def newton(
    g: Callable[[Tensor], Tensor], guess: Tensor, *, tolerance: float = 1e-5, most_steps: int = 50
) -> Tensor:
    """A vector near `guess` at which `g` is zero. It has derivatives by what `g` closes over."""

    def step(x: Tensor) -> Tensor:
        return x - ab.linalg.solve(ab.jacobian(g)(x), g(x))

    def is_far(state: tuple[Tensor, Tensor]) -> Tensor:
        return (ab.max(ab.abs(g(state[1]))) > tolerance) & (state[0] < most_steps)

    _, root = ab.while_loop(is_far, lambda state: (state[0] + 1, step(state[1])), (0, guess))
    # The path to the root does not matter. Two steps from there have its first three derivatives.
    return step(step(ab.stop_gradient(root)))


@ab.interop.native
def odeint(rhs: Callable[[Tensor, Tensor], Tensor], start: Tensor, times: Tensor) -> Tensor:
    """The solution of `dy/dt = rhs(t, y)` at `times`, with a Runge-Kutta step between each two."""

    def step(y: Tensor, span: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        t, h = span
        a = rhs(t, y)
        b = rhs(t + h / 2, y + h / 2 * a)
        c = rhs(t + h / 2, y + h / 2 * b)
        d = rhs(t + h, y + h * c)
        y = y + h / 6 * (a + 2 * b + 2 * c + d)
        return y, y

    _, path = ab.scan(step, start, (times[:-1], times[1:] - times[:-1]))
    return ab.concat([start[None], path])


@ab.interop.native
def conjugate_gradients(a: Tensor, b: Tensor) -> Tensor:
    """The solution of `a @ x = b`, for a symmetric positive definite `a`."""
    return _solve(a, b)


@ab.custom_vjp
def _solve(a: Tensor, b: Tensor) -> Tensor:
    enough = (10 * ab.finfo(b.dtype).eps) ** 2 * (b @ b)

    def step(state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        count, x, residual, direction, error = state
        image = a @ direction
        length = error / (direction @ image)
        residual = residual - length * image
        new = residual @ residual
        return count + 1, x + length * direction, residual, residual + new / error * direction, new

    start = 0, ab.zeros_like(b), b, b, b @ b
    x: Tensor = ab.while_loop(lambda s: (s[4] > enough) & (s[0] < 10 * len(b)), step, start)[1]
    return x


def _forward(a: Tensor, b: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    x = _solve(a, b)
    return x, (a, x)


def _backward(residuals: tuple[Tensor, Tensor], g: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient is one more solve, so no step of the first has to be kept."""
    a, x = residuals
    u = _solve(a.T, g)
    return -u[:, None] * x, u


_solve.defvjp(_forward, _backward)
