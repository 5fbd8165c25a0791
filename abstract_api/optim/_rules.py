"""The optimisers. Each has the defaults of its namesake in `torch.optim`, and takes its steps."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.add_product import ADD_PRODUCT
from abstract_api._array.tensor import Tensor
from abstract_api.errors import ArgumentError
from abstract_api.optim._arguments import checked_number, checked_scalar
from abstract_api.optim._optimizer import Optimizer, Rule, Slots
from abstract_api.optim._schedules import Schedule

_Rate = float | Tensor | Schedule
_Decays = Callable[[str, Tensor], bool] | None


@dataclass(frozen=True)
class _SGD(Optimizer):
    momentum: float
    nesterov: bool

    def _slot_names(self) -> list[str]:
        return ["momentum"] if self.momentum else []

    def _rule(self, rate: Tensor, count: Tensor) -> Rule:
        step = -rate

        def rule(p: Tensor, g: Tensor, slots: Slots, decay: float) -> tuple[Tensor, Slots]:
            if decay:
                g = ADD_PRODUCT(g, p, decay)
            if not self.momentum:
                return ADD_PRODUCT(p, g, step), {}
            velocity = ADD_PRODUCT(g, slots["momentum"], self.momentum)
            direction = ADD_PRODUCT(g, velocity, self.momentum) if self.nesterov else velocity
            return ADD_PRODUCT(p, direction, step), {"momentum": velocity}

        return rule


@dataclass(frozen=True)
class _Adam(Optimizer):
    betas: tuple[float, float]
    eps: float
    decoupled: bool

    def _slot_names(self) -> list[str]:
        return ["mean", "mean_square"]

    def _rule(self, rate: Tensor, count: Tensor) -> Rule:
        b1, b2 = self.betas
        # 1 - beta**count, which as written would lose most of float32's digits in the first steps.
        c1, c2 = (-xp.expm1(count * (math.log(b) if b else -math.inf)) for b in self.betas)
        # Both corrections go into the scalars, which saves passes over each parameter.
        root = xp.sqrt(c2)
        step, eps = -rate * root / c1, self.eps * root
        shrinkage = functools.cache(lambda decay: 1 - rate * decay)

        def rule(p: Tensor, g: Tensor, slots: Slots, decay: float) -> tuple[Tensor, Slots]:
            if decay and self.decoupled:
                p = p * shrinkage(decay)
            elif decay:
                g = ADD_PRODUCT(g, p, decay)
            mean = ADD_PRODUCT(b1 * slots["mean"], g, 1 - b1)
            mean_square = ADD_PRODUCT(b2 * slots["mean_square"], (1 - b2) * g, g)
            p = ADD_PRODUCT(p, mean / (xp.sqrt(mean_square) + eps), step)
            return p, {"mean": mean, "mean_square": mean_square}

        return rule


def sgd(
    learning_rate: _Rate,
    *,
    momentum: float = 0.0,
    nesterov: bool = False,
    weight_decay: float = 0.0,
    decays: _Decays = None,
) -> Optimizer:
    """Gradient descent. Weight decay is added to the gradient where `decays(name, parameter)`."""
    momentum = checked_number("sgd", "momentum", momentum)
    if nesterov and not momentum:
        raise ArgumentError("optim.sgd: nesterov=True needs a momentum above 0")
    return _SGD(*_common("sgd", learning_rate, weight_decay, decays), momentum, nesterov)


def adam(
    learning_rate: _Rate,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decays: _Decays = None,
) -> Optimizer:
    """Adam. Weight decay is added to the gradient where `decays(name, parameter)`."""
    common = _common("adam", learning_rate, weight_decay, decays)
    return _Adam(*common, _betas("adam", betas), checked_number("adam", "eps", eps), False)


def adamw(
    learning_rate: _Rate,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    decays: _Decays = None,
) -> Optimizer:
    """Adam, with weight decay that shrinks a parameter directly where `decays(name, parameter)`."""
    common = _common("adamw", learning_rate, weight_decay, decays)
    return _Adam(*common, _betas("adamw", betas), checked_number("adamw", "eps", eps), True)


def _common(name: str, rate: _Rate, decay: float, decays: _Decays) -> tuple[_Rate, float, _Decays]:
    if decays is not None and not callable(decays):
        raise ArgumentError(
            f"optim.{name}: `decays` must be a function of a name and a parameter, "
            f"not {decays!r:.80}"
        )
    rate = rate if callable(rate) else checked_scalar(name, "learning_rate", rate)
    return rate, checked_number(name, "weight_decay", decay), decays


def _betas(name: str, betas: Any) -> tuple[float, float]:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ArgumentError(f"optim.{name}: `betas` must be a pair of numbers, not {betas!r:.80}")
    first, second = (checked_number(name, "betas", beta, below=1) for beta in betas)
    return first, second
