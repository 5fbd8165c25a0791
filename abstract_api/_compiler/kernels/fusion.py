"""Giving two steps to one of the backend's fused kernels, such as a product with a bias."""

from __future__ import annotations

from abstract_api._compiler.kernels.schedule import Code, Step, Value


def fuse(code: Code) -> None:
    """Fuse each step with one before it whose result nothing else uses, where the backend can."""
    leaders = {first for first, _ in code.target.fusions}
    producers = {
        step.outputs[0]: step
        for step in code.steps
        if step.type in leaders and not step.multiple and step.signature.is_pure
    }
    if not producers:
        return
    uses = code.use_counts()
    producers = {value: step for value, step in producers.items() if uses[value] == 1}
    absorbed = {_absorb(code, step, producers) for step in code.steps if step.type}
    code.steps = [step for step in code.steps if step not in absorbed]


def _absorb(code: Code, step: Step, producers: dict[Value, Step]) -> Step | None:
    """The producer that has been made a part of `step`, if any."""
    for position, value in enumerate(step.inputs):
        first = producers.get(value)
        if first is None or not first.single_op:
            continue
        fusion = code.target.fusions.get((first.signature.op.name, step.signature.op.name))
        kernel = fusion and fusion(first.signature, step.signature, position)
        if kernel is not None:
            step.inputs = first.inputs + step.inputs[:position] + step.inputs[position + 1 :]
            step.kernel, step.single_op = kernel, False
            step.source, step.merged = first.source, first.ops
            return first
    return None
