"""Giving 16-bit floats straight to a backward kernel, which computes in float32 anyway.

wide = gelu_backward(astype(g), astype(x))     ->    slope = gelu_backward(g, x)
slope = astype(wide, bfloat16)
"""

from __future__ import annotations

from abstract_api._compiler.kernels.schedule import Code, Step, Value
from abstract_api._compiler.passes.dead_code import remove_dead_code
from abstract_api.backend import dtypes as dt


def narrow_slopes(code: Code) -> None:
    """Rewrite each elementwise backward op between casts, if the backend has it for 16 bits."""
    uses, steps = code.use_counts(), code.steps
    code.steps = [(step.type == "astype" and _narrowed(code, step, uses)) or step for step in steps]
    if code.steps != steps:
        remove_dead_code(code)


def _narrowed(code: Code, cast: Step, uses: dict[Value, int]) -> Step | None:
    (wide,), (result,) = cast.inputs, cast.outputs
    if result.dtype not in dt.HALF or wide.signature is None or uses[wide] != 1:
        return None
    op = wide.signature.op
    inputs = [x.operands[0] for x in wide.operands if x.made_by("astype")]
    if not (op.elementwise and op.name.endswith("_backward") and len(inputs) == len(wide.operands)):
        return None
    if any(x.dtype is not result.dtype for x in inputs):
        return None
    if step := code.new_step(op.name, *inputs, **wide.signature.attrs):
        step.outputs, step.source = cast.outputs, cast.source
    return step
