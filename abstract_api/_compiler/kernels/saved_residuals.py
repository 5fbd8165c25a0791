"""Letting an op's backward kernel use what its forward kernel found, such as a norm's mean."""

from __future__ import annotations

from collections.abc import Hashable

from abstract_api._compiler.kernels.schedule import Code, Step, Value
from abstract_api.backend import TensorSpec, dtypes as dt

# What a forward kernel saves is its own business. This spec keeps every pass away from it.
_OPAQUE = TensorSpec((), dt.bool)


def pair_with_backward(code: Code) -> None:
    """Pair each `NAME_backward(g, x, ...)` with the latest `NAME(x, ...)`, if the backend can."""
    pairings = code.target.pairings
    if not pairings:
        return
    forwards: dict[Hashable, Step] = {}
    for step in filter(lambda step: step.is_own, code.steps):
        name = step.signature.op.name
        if name in pairings:
            forwards[f"{name}_backward", step.inputs[0]] = step
        elif len(step.inputs) > 1:
            forward = forwards.get((name, step.inputs[1]))
            if forward and _is_backward_of(forward, step):
                _pair(code, forward, step)


def _is_backward_of(forward: Step, backward: Step) -> bool:
    """It may do without an input that every use has, as a bias, but not without one like a mask."""
    given = backward.inputs[1:]
    optional = {len(step.inputs) - len(step.signature.op.inputs) for step in (forward, backward)}
    return (
        len(optional) == 1
        and forward.inputs[: len(given)] == given
        and forward.signature.params == backward.signature.params
    )


def _pair(code: Code, forward: Step, backward: Step) -> None:
    signature = forward.signature
    kernels = code.target.pairings[signature.op.name](signature, backward.signature)
    if kernels is None:
        return
    if forward.single_op:
        forward.kernel, forward.single_op, forward.multiple = kernels[0], False, True
        forward.outputs += (Value(_OPAQUE),)
    backward.kernel, backward.single_op = kernels[1], False
    backward.inputs = forward.outputs + backward.inputs
