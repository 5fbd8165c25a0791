"""Optimisers, schedules for their learning rate, and gradient clipping, as in `torch.optim`.

An optimiser holds no state: `state = optimizer.init(params)` makes it, and
`params, state = optimizer.update(grads, state, params)` takes a step.
"""

from abstract_api._support.public_paths import publish as _publish
from abstract_api.optim._clipping import clip_by_global_norm, clip_by_value, global_norm
from abstract_api.optim._optimizer import Optimizer, State
from abstract_api.optim._rules import adam, adamw, sgd
from abstract_api.optim._schedules import (
    cosine_schedule,
    exponential_schedule,
    linear_schedule,
    milestone_schedule,
    warmup_schedule,
)

__all__ = [
    "Optimizer",
    "State",
    "adam",
    "adamw",
    "clip_by_global_norm",
    "clip_by_value",
    "cosine_schedule",
    "exponential_schedule",
    "global_norm",
    "linear_schedule",
    "milestone_schedule",
    "sgd",
    "warmup_schedule",
]
_publish(__name__, globals())
