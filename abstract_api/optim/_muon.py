"""Muon, which steps along the momentum made nearly orthogonal."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._support.public_paths import pickled
from abstract_api.errors import ArgumentError, ShapeError
from abstract_api.linalg import vector_norm
from abstract_api.optim._arguments import checked_number, checked_steps
from abstract_api.optim._optimizer import Optimizer, Slots, Step
from abstract_api.optim._rules import Decays, Rate, common_settings

_SCALES: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


@pickled
@dataclass(frozen=True)
class _Muon(Optimizer):
    momentum: float
    nesterov: bool
    ns_coefficients: tuple[float, ...]
    eps: float
    ns_steps: int
    adjust_lr_fn: str

    def slot_names(self) -> list[str]:
        return ["momentum"]

    def _rule_for(self, name: str, parameter: Tensor) -> Optimizer:
        if parameter.ndim < 2:
            raise ShapeError(
                f"optim.muon: {name!r} is a {parameter.spec}, and Muon is for matrices. Give the "
                "rest another optimiser, as in "
                'optim.groups({lambda name, p: p.ndim > 1: muon, "*": adamw}).'
            )
        return self

    def step(self, p: Tensor, g: Tensor, slots: Slots, now: Step) -> tuple[Tensor, Slots]:
        velocity = self.momentum * slots["momentum"] + (1 - self.momentum) * g
        blend = self.momentum * velocity + (1 - self.momentum) * g if self.nesterov else velocity
        matrix = xp.flatten(blend, 1)
        direction = xp.reshape(self._orthogonalized(matrix), p.shape)
        scale = _SCALES[self.adjust_lr_fn](*matrix.shape)
        return p - now.rate * (scale * direction + now.decay * p), {"momentum": velocity}

    def _orthogonalized(self, x: Tensor) -> Tensor:
        """Newton-Schulz steps, which take every singular value towards 1."""
        if x.shape[0] > x.shape[1]:
            return self._orthogonalized(x.T).T
        (a, b, c), x = self.ns_coefficients, x / xp.maximum(vector_norm(x), self.eps)
        for _ in range(self.ns_steps):
            gram = x @ x.T
            x = a * x + (b * gram + c * (gram @ gram)) @ x
        return x


def muon(
    learning_rate: Rate,
    *,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: Literal["original", "match_rms_adamw"] = "original",
    weight_decay: float = 0.1,
    decays: Decays = None,
) -> Optimizer:
    """Muon, for the matrices of hidden layers. A kernel counts as (out, all its other axes).

    It decays as `adamw`. Its products are in float32, where torch's are in bfloat16.
    """
    if adjust_lr_fn not in _SCALES or len(ns_coefficients) != 3:
        raise ArgumentError(
            f"optim.muon: takes three `ns_coefficients`, and {' or '.join(_SCALES)} as "
            f"`adjust_lr_fn`; not {ns_coefficients!r} and {adjust_lr_fn!r}"
        )
    return _Muon(
        momentum=checked_number("muon", "momentum", momentum, below=1),
        nesterov=bool(nesterov),
        ns_coefficients=tuple(map(float, ns_coefficients)),
        eps=checked_number("muon", "eps", eps),
        ns_steps=checked_steps("muon", "ns_steps", ns_steps),
        adjust_lr_fn=adjust_lr_fn,
        **common_settings("muon", learning_rate, weight_decay, decays),
    )
