"""Giving 16-bit floats straight to an elementwise backward op, which computes in float32 anyway.

a, b = astype(g, float32), astype(x, float32)
wide = gelu_backward(a, b)                       ->    y = gelu_backward(g, x)
y = astype(wide, bfloat16)
"""

from __future__ import annotations

from collections.abc import Mapping

from abstract_api._array.conversion import ASTYPE
from abstract_api._compiler.ir import Region, Step, Value
from abstract_api._compiler.target import Target
from abstract_api._core import dtypes as dt


def narrow_backward_ops(region: Region, target: Target) -> None:
    """Rewrite each such op between casts, if the target keeps it for 16 bits."""
    uses = region.use_counts()
    region.steps = [
        (step.op is ASTYPE and _narrowed(step, uses, target)) or step for step in region.steps
    ]


def _narrowed(cast: Step, uses: Mapping[Value, int], target: Target) -> Step | None:
    (wide,), dtype = cast.inputs, cast.outputs[0].dtype
    backward = wide.producer
    if dtype not in dt.HALF or backward is None or uses[wide] != 1:
        return None
    if not (backward.op.elementwise and backward.op.backward_of):
        return None
    inputs = [widening.inputs[0] for x in backward.inputs if (widening := x.made_by(ASTYPE))]
    if len(inputs) != len(backward.inputs) or any(x.dtype is not dtype for x in inputs):
        return None
    if step := target.new_step(backward.op, *inputs, **backward.signature.attrs):
        step.replace(cast)
    return step
