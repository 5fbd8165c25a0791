"""The optimisers. Each has the defaults of its namesake in `torch.optim`, and takes its steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.math.arithmetic import ADD_PRODUCT
from abstract_api._array.nn.adam import ADAM
from abstract_api._array.tensor import Tensor
from abstract_api._support.public_paths import pickled
from abstract_api.errors import ArgumentError
from abstract_api.optim._arguments import checked_number, checked_scalar
from abstract_api.optim._optimizer import Member, Optimizer, Slots, Step
from abstract_api.optim._schedules import Schedule

Rate = float | Tensor | Schedule
Decays = Callable[[str, Tensor], bool] | None


@pickled
@dataclass(frozen=True)
class _SGD(Optimizer):
    elementwise = True
    momentum: float
    nesterov: bool

    def slot_names(self) -> list[str]:
        return ["momentum"] if self.momentum else []

    def step(self, p: Tensor, g: Tensor, slots: Slots, now: Step) -> tuple[Tensor, Slots]:
        if now.decay:
            g = ADD_PRODUCT(g, p, now.decay)
        if not self.momentum:
            return ADD_PRODUCT(p, g, -now.rate), {}
        velocity = ADD_PRODUCT(g, slots["momentum"], self.momentum)
        direction = ADD_PRODUCT(g, velocity, self.momentum) if self.nesterov else velocity
        return ADD_PRODUCT(p, direction, -now.rate), {"momentum": velocity}


@pickled
@dataclass(frozen=True)
class _Adam(Optimizer):
    elementwise = True
    betas: tuple[float, float]
    eps: float
    decoupled: bool

    def slot_names(self) -> list[str]:
        return ["mean", "mean_square"]

    def step(self, p: Tensor, g: Tensor, slots: Slots, now: Step) -> tuple[Tensor, Slots]:
        return self._step_all([(p, g, slots)], now)[0]

    def _step_all(self, members: list[Member], now: Step) -> list[tuple[Tensor, Slots]]:
        tensors = [
            x for p, g, slots in members for x in (p, g, slots["mean"], slots["mean_square"])
        ]
        beta1, beta2 = self.betas
        attrs = {"beta1": beta1, "beta2": beta2, "eps": self.eps, "decoupled": self.decoupled}
        results = ADAM.outputs(now.rate, now.number, *tensors, decay=now.decay, **attrs)
        triples = zip(results[::3], results[1::3], results[2::3], strict=True)
        return [(p, {"mean": mean, "mean_square": square}) for p, mean, square in triples]


@pickled
@dataclass(frozen=True)
class _RMSprop(Optimizer):
    elementwise = True
    alpha: float
    eps: float
    momentum: float
    centered: bool

    def slot_names(self) -> list[str]:
        return ["mean_square"] + ["mean"] * self.centered + ["momentum"] * bool(self.momentum)

    def step(self, p: Tensor, g: Tensor, slots: Slots, now: Step) -> tuple[Tensor, Slots]:
        g = g + now.decay * p if now.decay else g
        spread = slots["mean_square"] = self.alpha * slots["mean_square"] + (1 - self.alpha) * g * g
        if self.centered:
            slots["mean"] = self.alpha * slots["mean"] + (1 - self.alpha) * g
            spread = xp.maximum(spread - xp.square(slots["mean"]), 0)
        direction = g / (xp.sqrt(spread) + self.eps)
        if self.momentum:
            direction = slots["momentum"] = self.momentum * slots["momentum"] + direction
        return p - now.rate * direction, slots


@pickled
@dataclass(frozen=True)
class _Lion(Optimizer):
    elementwise = True
    betas: tuple[float, float]

    def slot_names(self) -> list[str]:
        return ["mean"]

    def step(self, p: Tensor, g: Tensor, slots: Slots, now: Step) -> tuple[Tensor, Slots]:
        blend, mean = (beta * slots["mean"] + (1 - beta) * g for beta in self.betas)
        return p - now.rate * (xp.sign(blend) + now.decay * p), {"mean": mean}


def sgd(
    learning_rate: Rate,
    *,
    momentum: float = 0.0,
    nesterov: bool = False,
    weight_decay: float = 0.0,
    decays: Decays = None,
) -> Optimizer:
    """Gradient descent. Weight decay is added to the gradient where `decays(name, parameter)`."""
    momentum = checked_number("sgd", "momentum", momentum)
    if nesterov and not momentum:
        raise ArgumentError("optim.sgd: nesterov=True needs a momentum above 0")
    return _SGD(
        momentum=momentum,
        nesterov=nesterov,
        **common_settings("sgd", learning_rate, weight_decay, decays),
    )


def adam(
    learning_rate: Rate,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decays: Decays = None,
) -> Optimizer:
    """Adam. Weight decay is added to the gradient where `decays(name, parameter)`."""
    common = common_settings("adam", learning_rate, weight_decay, decays)
    return _Adam(
        betas=_betas("adam", betas),
        eps=checked_number("adam", "eps", eps),
        decoupled=False,
        **common,
    )


def adamw(
    learning_rate: Rate,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    decays: Decays = None,
) -> Optimizer:
    """Adam, with weight decay that shrinks a parameter directly where `decays(name, parameter)`."""
    common = common_settings("adamw", learning_rate, weight_decay, decays)
    return _Adam(
        betas=_betas("adamw", betas),
        eps=checked_number("adamw", "eps", eps),
        decoupled=True,
        **common,
    )


def rmsprop(
    learning_rate: Rate,
    *,
    alpha: float = 0.99,
    eps: float = 1e-8,
    momentum: float = 0.0,
    centered: bool = False,
    weight_decay: float = 0.0,
    decays: Decays = None,
) -> Optimizer:
    """RMSprop. Weight decay is added to the gradient where `decays(name, parameter)`."""
    return _RMSprop(
        alpha=checked_number("rmsprop", "alpha", alpha, below=1),
        eps=checked_number("rmsprop", "eps", eps),
        momentum=checked_number("rmsprop", "momentum", momentum),
        centered=bool(centered),
        **common_settings("rmsprop", learning_rate, weight_decay, decays),
    )


def lion(
    learning_rate: Rate,
    *,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float = 0.0,
    decays: Decays = None,
) -> Optimizer:
    """Lion, which steps by the sign of a blend of momentum and gradient. It decays as `adamw`."""
    common = common_settings("lion", learning_rate, weight_decay, decays)
    return _Lion(betas=_betas("lion", betas), **common)


def common_settings(name: str, rate: Rate, decay: float, decays: Decays) -> dict[str, Any]:
    """The fields of `Optimizer` itself, checked."""
    if decays is not None and not callable(decays):
        raise ArgumentError(
            f"optim.{name}: `decays` must be a function of a name and a parameter, "
            f"not {decays!r:.80}"
        )
    rate = rate if callable(rate) else checked_scalar(name, "learning_rate", rate)
    decay = checked_number(name, "weight_decay", decay)
    return {"learning_rate": rate, "weight_decay": decay, "decays": decays}


def _betas(name: str, betas: Any) -> tuple[float, float]:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ArgumentError(f"optim.{name}: `betas` must be a pair of numbers, not {betas!r:.80}")
    first, second = (checked_number(name, "betas", beta, below=1) for beta in betas)
    return first, second
