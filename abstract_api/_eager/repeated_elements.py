"""Eager arithmetic on arrays that only repeat one element, as a frozen parameter's gradient does.

The result repeats one element too, so scaling and adding up trees of gradients fills no memory.
"""

from __future__ import annotations

import math
from typing import Any

from abstract_api._array.conversion import COPY
from abstract_api._array.shape.manipulation import BROADCAST_TO
from abstract_api._core.op_record import Signature
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api._dispatch.immediate import ImmediateContext, Kernel

# Below this, the memory is not worth a look at every call's operands.
_FEWEST_ELEMENTS = 1 << 14


def keeping_repeats(
    context: ImmediateContext, signature: Signature, specs: tuple[TensorSpec, ...], kernel: Kernel
) -> Kernel:
    """`kernel`, made to compute one element if its inputs, of `specs`, each repeat one."""
    op, buffers = signature.op, context.buffers
    if buffers is None or not op.elementwise or op.multiple or op is COPY:
        return kernel
    shape = signature.outputs[0].shape
    if math.prod(shape) < _FEWEST_ELEMENTS:
        return kernel
    spread = BROADCAST_TO.bind({"shape": shape})

    def first(array: Any, spec: TensorSpec) -> Any:
        element = array[(0,) * len(spec.shape)] if spec.shape else array
        return context.wrap(element, spec_of((), spec.dtype))

    def run(*arrays: Any) -> Any:
        if not all(map(buffers.repeats_one_element, arrays)):
            return kernel(*arrays)
        one = context.execute(op, tuple(map(first, arrays, specs)), signature.attrs)
        results: Any = context.execute(BROADCAST_TO, one, spread)
        return results[0].native

    return run
