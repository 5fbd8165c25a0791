"""A dozen scientific programs in float64, each written once for both us and JAX.

Each takes a `Library`, and gives a function and the NumPy arrays to call it on.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Program = tuple[Callable[..., Any], list[Any]]
PROGRAMS: dict[str, Callable[[Library], Program]] = {}


class Library(NamedTuple):
    xp: Any
    scan: Callable[..., Any]
    while_loop: Callable[..., Any]
    cond: Callable[..., Any]
    grad: Callable[..., Any]
    vmap: Callable[..., Any]
    logsumexp: Callable[..., Any]


def program(make: Callable[[Library], Program]) -> Callable[[Library], Program]:
    PROGRAMS[make.__name__.replace("_", "-")] = make
    return make


def _normal(*shape: int) -> Any:
    return np.random.default_rng(len(shape) + sum(shape)).standard_normal(shape)


def _rk4(field: Callable[[Any], Any], y: Any, dt: float) -> Any:
    k1 = field(y)
    k2 = field(y + dt / 2 * k1)
    k3 = field(y + dt / 2 * k2)
    return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + field(y + dt * k3))


def _lorenz(lib: Library, p: Any, y: Any) -> Any:
    def field(u: Any) -> Any:
        x, y, z = u[0], u[1], u[2]
        return lib.xp.stack([p[0] * (y - x), x * (p[1] - z) - y, x * y - p[2] * z])

    return lib.scan(lambda y, _: (_rk4(field, y, 0.002), y), y, None, length=2000)[1]


@program
def rk4(lib: Library) -> Program:
    """The Lorenz system, 2,000 steps of RK4"""
    return lambda p, y: _lorenz(lib, p, y), [np.array([10, 28, 8 / 3]), np.ones(3)]


@program
def rk4_gradient(lib: Library) -> Program:
    """The gradient of the Lorenz system's path"""
    return lib.grad(lambda p, y: lib.xp.mean(_lorenz(lib, p, y) ** 2)), rk4(lib)[1]


@program
def adaptive_ode(lib: Library) -> Program:
    """Van der Pol's oscillator, with adaptive steps"""
    xp = lib.xp

    def solve(mu: Any, y: Any) -> Any:
        def field(u: Any) -> Any:
            return xp.stack([u[1], mu * (1 - u[0] ** 2) * u[1] - u[0]])

        def step(state: Any) -> Any:
            t, y, dt = state
            dt = xp.minimum(dt, 20 - t)
            k1 = field(y)
            k2 = field(y + dt / 2 * k1)
            k3 = field(y + 0.75 * dt * k2)
            new = y + dt * (2 * k1 + 3 * k2 + 4 * k3) / 9
            error = dt * (-5 * k1 / 72 + k2 / 12 + k3 / 9 - field(new) / 8)
            size = xp.sqrt(xp.mean(error**2)) / 1e-8
            factor = xp.clip(0.9 * size ** (-1 / 3), 0.2, 5.0)
            return xp.where(size <= 1, t + dt, t), xp.where(size <= 1, new, y), dt * factor

        return lib.while_loop(lambda state: state[0] < 20, step, (0 * mu, y, 0 * mu + 0.01))[1]

    return solve, [np.array(5.0), np.array([2.0, 0.0])]


@program
def neural_ode_gradient(lib: Library) -> Program:
    """The gradient of a neural ODE: 32 states of 8, width 64, 50 steps"""

    def loss(w1: Any, w2: Any, y: Any) -> Any:
        def step(y: Any, _: None) -> Any:
            return _rk4(lambda u: lib.xp.tanh(u @ w1) @ w2, y, 0.02), None

        return lib.xp.sum(lib.scan(step, y, None, length=50)[0] ** 2)

    return lib.grad(loss, argnums=(0, 1)), [_normal(8, 64) / 3, _normal(64, 8) / 8, _normal(32, 8)]


@program
def kalman(lib: Library) -> Program:
    """A Kalman filter: 4 states, 2 measurements, 1,000 steps"""
    xp = lib.xp

    def run(a: Any, h: Any, q: Any, r: Any, zs: Any) -> Any:
        def step(state: Any, z: Any) -> Any:
            x, p = a @ state[0], a @ state[1] @ a.T + q
            gain = xp.linalg.solve(h @ p @ h.T + r, h @ p).T
            x = x + gain @ (z - h @ x)
            return (x, p - gain @ h @ p), x

        return lib.scan(step, (0 * q[0], 10 * q), zs)[1]

    return run, [
        0.9 * np.eye(4) + 0.1 * np.eye(4, k=2),
        np.eye(2, 4),
        np.eye(4),
        np.eye(2),
        _normal(1000, 2),
    ]


@program
def particle_filter(lib: Library) -> Program:
    """Importance weights of 2,000 particles, 100 steps"""
    xp = lib.xp

    def run(x: Any, noise: Any, zs: Any) -> Any:
        def step(state: Any, inputs: Any) -> Any:
            x = 0.5 * state[0] + 2 * xp.sin(state[0]) + inputs[0]
            weights = state[1] - 0.05 * (inputs[1] - x) ** 2
            weights = weights - lib.logsumexp(weights)
            return (x, weights), xp.sum(xp.exp(weights) * x)

        return lib.scan(step, (x, 0 * x), (noise, zs))[1]

    return run, [_normal(2000), _normal(100, 2000), _normal(100)]


@program
def hmm(lib: Library) -> Program:
    """The gradient of a hidden Markov model's likelihood: 16 states, 1,000 steps"""

    def likelihood(transitions: Any, emissions: Any) -> Any:
        def step(alpha: Any, emission: Any) -> Any:
            return lib.logsumexp(alpha[:, None] + transitions, axis=0) + emission, None

        return lib.logsumexp(lib.scan(step, emissions[0], emissions)[0])

    return lib.grad(likelihood), [_normal(16, 16), _normal(1000, 16)]


@program
def hmc(lib: Library) -> Program:
    """Hamiltonian Monte Carlo for a logistic regression: 200 x 10, 100 draws of 10 leaps"""
    xp = lib.xp

    def run(x: Any, y: Any, momenta: Any, thresholds: Any) -> Any:
        def energy(w: Any) -> Any:
            return xp.sum(xp.log1p(xp.exp(-y * (x @ w)))) + xp.sum(w * w) / 2

        def leap(state: Any, _: None) -> Any:
            w = state[0] + 0.025 * state[1]
            p = state[1] - 0.05 * lib.grad(energy)(w)
            return (w + 0.025 * p, p), None

        def draw(w: Any, inputs: Any) -> Any:
            (new, p), _ = lib.scan(leap, (w, inputs[0]), None, length=10)
            change = energy(w) - energy(new) + xp.sum(inputs[0] ** 2 - p**2) / 2
            w = lib.cond(inputs[1] < change, lambda: new, lambda: w)
            return w, w

        return lib.scan(draw, 0 * x[0], (momenta, thresholds))[1]

    return run, [_normal(200, 10), np.sign(_normal(200)), _normal(100, 10), -abs(_normal(100))]


@program
def sinkhorn(lib: Library) -> Program:
    """Sinkhorn's algorithm in the log domain: 256 x 256, 50 rounds"""

    def run(cost: Any) -> Any:
        def step(state: Any, _: None) -> Any:
            f = -0.1 * lib.logsumexp((state[1] - cost) / 0.1, axis=1)
            return (f, -0.1 * lib.logsumexp((f[:, None] - cost) / 0.1, axis=0)), None

        return lib.scan(step, (0 * cost[0], 0 * cost[0]), None, length=50)[0]

    return run, [_normal(256, 256) ** 2]


@program
def pinn(lib: Library) -> Program:
    """The gradient of a PINN's residual: 512 points, width 32, a second derivative"""
    xp = lib.xp

    def loss(w1: Any, w2: Any, w3: Any, points: Any) -> Any:
        def u(x: Any) -> Any:
            return xp.tanh(xp.tanh(x * w1[0] + w1[1]) @ w2) @ w3

        return xp.mean((lib.vmap(lib.grad(lib.grad(u)))(points) + xp.sin(points)) ** 2)

    weights = _normal(2, 32), _normal(32, 32) / 6, _normal(32) / 6
    return lib.grad(loss, argnums=(0, 1, 2)), [*weights, np.linspace(0, 3, 512)]


@program
def n_body(lib: Library) -> Program:
    """256 bodies under gravity, 20 steps"""
    xp = lib.xp

    def run(x: Any, v: Any) -> Any:
        def step(state: Any, _: None) -> Any:
            d = state[0][None] - state[0][:, None]
            squares = xp.sum(d * d, axis=-1, keepdims=True) + 0.01
            v = state[1] + 0.001 * xp.sum(d / (squares * xp.sqrt(squares)), axis=1)
            return (state[0] + 0.001 * v, v), None

        return lib.scan(step, (x, v), None, length=20)[0]

    return run, [_normal(256, 3), np.zeros((256, 3))]


@program
def stencil(lib: Library) -> Program:
    """The heat equation on 256 x 256, 100 steps"""

    def step(u: Any, _: None) -> Any:
        change = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        return u.at[1:-1, 1:-1].add(0.2 * change), None

    return lambda u: lib.scan(step, u, None, length=100)[0], [_normal(256, 256)]
