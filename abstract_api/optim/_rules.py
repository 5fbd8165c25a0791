"""The optimisers. Each has the defaults of its namesake in `torch.optim`, and takes its steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from abstract_api._array.math.arithmetic import ADD_PRODUCT
from abstract_api._array.nn.adam import ADAM
from abstract_api._array.tensor import Tensor
from abstract_api._support.public_paths import pickled
from abstract_api.errors import ArgumentError
from abstract_api.optim._arguments import checked_number, checked_scalar
from abstract_api.optim._optimizer import Member, Optimizer, Slots
from abstract_api.optim._schedules import Schedule

_Rate = float | Tensor | Schedule
_Decays = Callable[[str, Tensor], bool] | None


@pickled
@dataclass(frozen=True)
class _SGD(Optimizer):
    momentum: float
    nesterov: bool

    def _slot_names(self) -> list[str]:
        return ["momentum"] if self.momentum else []

    def _step(
        self, rate: Tensor, count: Tensor, decay: float, members: list[Member]
    ) -> list[tuple[Tensor, Slots]]:
        step = -rate

        def rule(p: Tensor, g: Tensor, slots: Slots) -> tuple[Tensor, Slots]:
            if decay:
                g = ADD_PRODUCT(g, p, decay)
            if not self.momentum:
                return ADD_PRODUCT(p, g, step), {}
            velocity = ADD_PRODUCT(g, slots["momentum"], self.momentum)
            direction = ADD_PRODUCT(g, velocity, self.momentum) if self.nesterov else velocity
            return ADD_PRODUCT(p, direction, step), {"momentum": velocity}

        return [rule(*member) for member in members]


@pickled
@dataclass(frozen=True)
class _Adam(Optimizer):
    betas: tuple[float, float]
    eps: float
    decoupled: bool

    def _slot_names(self) -> list[str]:
        return ["mean", "mean_square"]

    def _step(
        self, rate: Tensor, count: Tensor, decay: float, members: list[Member]
    ) -> list[tuple[Tensor, Slots]]:
        tensors = [
            x for p, g, slots in members for x in (p, g, slots["mean"], slots["mean_square"])
        ]
        beta1, beta2 = self.betas
        attrs = {"beta1": beta1, "beta2": beta2, "eps": self.eps, "decoupled": self.decoupled}
        results = ADAM.outputs(rate, count, *tensors, decay=decay, **attrs)
        triples = zip(results[::3], results[1::3], results[2::3], strict=True)
        return [(p, {"mean": mean, "mean_square": square}) for p, mean, square in triples]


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
