"""Constant folding: computing small values that depend on no input, so that rules can read them.

    v = add(variance, 1e-5)
    s = divide(weight, sqrt(v))     ->    s = constant([...])
    y = multiply(x, s)                    y = multiply(x, s)

Larger values are left to the runtime, so a model grows by little and weights keep their dtype.
"""

from __future__ import annotations

import math

import numpy as np

import abstract_api as ab
from abstract_api.backend import OPS, Effect, HostArray, ir
from abstract_api.backend.tracing import symbols
from abstract_api.errors import Error

_MOST_ELEMENTS = 1 << 14
_CONSTANT = OPS["constant"]
# A node holds these in less room than their elements take.
_KEPT = {"broadcast_to", "constant", "full", "iota", "permute_dims"}


def fold_constants(region: ir.Region) -> None:
    """Replace by a constant each step whose small result is known."""
    known: dict[ir.Value, HostArray] = {}
    for i, step in enumerate(region.steps):
        if step.op is _CONSTANT and _is_small(step.outputs[0]):
            known[step.outputs[0]] = step.params["value"]
        elif all(x in known for x in step.inputs) and _may_fold(step):
            if (array := _evaluate(step, [known[x] for x in step.inputs])) is None:
                continue
            known[step.outputs[0]] = array
            if step.op.name not in _KEPT:
                signature = _CONSTANT.resolve((), _CONSTANT.bind({"value": array}))
                region.steps[i] = ir.Step.new(signature, ())
                region.steps[i].replace(step)
                step.outputs[0].fill = array.item() if array.size == 1 else None


def _is_small(x: ir.Value) -> bool:
    return all(isinstance(n, int) for n in x.shape) and math.prod(x.shape) <= _MOST_ELEMENTS


def _may_fold(step: ir.Step) -> bool:
    op = step.op
    if op.multiple or op.collective or op.effect is Effect.ORDERED:
        return False
    if not _is_small(step.outputs[0]):
        return False
    if op.name == "astype" and sum(n > 1 for n in step.outputs[0].shape) > 1:
        return step.outputs[0].dtype.bits <= step.inputs[0].dtype.bits  # A matrix stays narrow.
    return not symbols(tuple(step.signature.attrs.values()))


def _evaluate(step: ir.Step, arrays: list[HostArray]) -> HostArray | None:
    """The result. If the op raises, it is for the model to fail, and only if it gets there."""
    host = ab.context("numpy")
    try:
        (result,) = host.execute(step.op, tuple(map(host.constant, arrays)), step.signature.attrs)
    except Error:
        return None
    return np.asarray(result)
