"""Computing a transposed product the other way round.

    p = matmul(a, b)          ->    at, bt = permute_dims(a), permute_dims(b)
    y = permute_dims(p)             y = matmul(bt, at)

A product reads a transposed operand for free, but whatever reads a transposed result pays. The
gradient of a linear layer's weight is of this form.
"""

from __future__ import annotations

from abstract_api._array.linalg.products import MATMUL
from abstract_api._array.shape.manipulation import PERMUTE_DIMS
from abstract_api._compiler.ir import Region, Step, Value
from abstract_api._compiler.target import Target


def absorb_transposes(region: Region, target: Target) -> None:
    """Rewrite each product of two matrices that is used only in its transpose."""
    transposes = {step.inputs[0]: step for step in region.steps if step.op is PERMUTE_DIMS}
    if not any(value.made_by(MATMUL) for value in transposes):
        return
    uses = region.use_counts()
    steps: list[Step] = []
    absorbed = set()
    for step in region.steps:
        transpose = transposes.get(step.outputs[0]) if step.op is MATMUL else None
        if transpose and uses[step.outputs[0]] == 1 and (product := _reversed(step, target)):
            absorbed.add(transpose)
            product[-1].replace(transpose)
            for part in product:
                part.source = step.source
            steps += product
        elif step not in absorbed:
            steps.append(step)
    region.steps = steps


def _reversed(product: Step, target: Target) -> list[Step] | None:
    if any(len(value.shape) != 2 for value in product.inputs):
        return None
    steps: list[Step] = []
    operands: list[Value] = []
    for value in reversed(product.inputs):
        if earlier := value.made_by(PERMUTE_DIMS):
            operands += earlier.inputs
        elif step := target.new_step(PERMUTE_DIMS, value, axes=(1, 0)):
            steps.append(step)
            operands += step.outputs
        else:
            return None
    last = target.new_step(MATMUL, *operands)
    return None if last is None else [*steps, last]
