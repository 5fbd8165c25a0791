"""Optimisers, schedules for their learning rate, and gradient clipping, as in `torch.optim`.

An optimiser holds no state: `state = optimizer.init(params)` makes it, and
`params, state = optimizer.update(grads, state, params)` takes a step.
"""

from abstract_api._support.public_paths import export_all as _export_all
from abstract_api.optim._accumulation import Accumulator as Accumulator
from abstract_api.optim._averaging import WeightAverage as WeightAverage
from abstract_api.optim._clipping import (
    clip_by_global_norm as clip_by_global_norm,
    clip_by_value as clip_by_value,
    global_norm as global_norm,
)
from abstract_api.optim._groups import groups as groups
from abstract_api.optim._lbfgs import lbfgs as lbfgs
from abstract_api.optim._muon import muon as muon
from abstract_api.optim._optimizer import Optimizer as Optimizer, State as State, Step as Step
from abstract_api.optim._rules import (
    adam as adam,
    adamw as adamw,
    lion as lion,
    rmsprop as rmsprop,
    sgd as sgd,
)
from abstract_api.optim._schedules import (
    cosine_schedule as cosine_schedule,
    exponential_schedule as exponential_schedule,
    linear_schedule as linear_schedule,
    milestone_schedule as milestone_schedule,
    warmup_schedule as warmup_schedule,
)

_export_all(globals())
