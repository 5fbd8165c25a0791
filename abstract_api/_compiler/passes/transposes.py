"""Computing `(a @ b).T` as `b.T @ a.T`.

A product reads a transposed operand for free, but whatever reads a transposed result pays. The
gradient of a linear layer's weight is of this form.
"""

from __future__ import annotations

from abstract_api._compiler.kernels.schedule import Code, Step, Value
from abstract_api._compiler.passes.dead_code import remove_dead_code


def absorb_transposes(code: Code) -> None:
    """Rewrite each product of two matrices that is used only in its transpose."""
    transposes = {step.inputs[0]: step for step in code.steps if step.type == "permute_dims"}
    if not any(value.made_by("matmul") for value in transposes):
        return
    uses = code.use_counts()
    steps: list[Step] = []
    absorbed = set()
    for step in code.steps:
        result = step.outputs[0] if step.type == "matmul" else None
        if result in transposes and uses[result] == 1 and (product := _reversed(code, step)):
            absorbed.add(transposes[result])
            product[-1].outputs = transposes[result].outputs
            product[-1].outputs[0].signature = product[-1].signature
            for part in product:
                part.source = step.source
            steps += product
        elif step not in absorbed:
            steps.append(step)
    code.steps = steps
    remove_dead_code(code)


def _reversed(code: Code, product: Step) -> list[Step] | None:
    if any(len(value.shape) != 2 for value in product.inputs):
        return None
    steps: list[Step] = []
    operands: list[Value] = []
    for value in reversed(product.inputs):
        if value.made_by("permute_dims"):
            operands.append(value.operands[0])
        elif step := code.new_step("permute_dims", value, axes=(1, 0)):
            steps.append(step)
            operands += step.outputs
        else:
            return None
    last = code.new_step("matmul", *operands)
    return None if last is None else [*steps, last]
