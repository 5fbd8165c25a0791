"""What the lowering keeps for ONNX, and the error that says which op stands in the way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from abstract_api.backend import (
    OPS,
    AbstractContext,
    Handles,
    OpRecord,
    Signature,
    dtypes as dt,
    ir,
)
from abstract_api.backend.tracing import user_line
from abstract_api.errors import TracingError, UnsupportedError
from abstract_graph._onnx.export.folding import fold_constants
from abstract_graph._onnx.export.rule_table import Rule, find_match, find_rule, is_complex

_ASTYPE = OPS["astype"]
# These only prepare the operands of the op that the user wrote.
_INCIDENTAL = _ASTYPE, OPS["constant"], OPS["full"]


class OnnxTarget(ir.Target):
    """Keeps ops that have a rule. One that cannot be decomposed stays, as it may prove unused."""

    optimizes = False

    def __init__(self, without: OpRecord | None = None) -> None:
        self._without = without
        """An op that is decomposed although it has a rule."""

    def keeps(self, signature: Signature) -> bool:
        op = signature.op
        if op is self._without:
            return False
        by_parts = op.by_parts and signature.dtype in dt.COMPLEX
        return not (op.decomposition or by_parts) or find_rule(signature) is not None

    def decompose(self, context: AbstractContext, signature: Signature, inputs: Handles) -> Handles:
        try:
            return super().decompose(context, signature, inputs)
        except TracingError as error:
            raise UnsupportedError(
                f"to_onnx: cannot export {signature.op.name} on {signature.dtype}, traced at "
                f"{user_line()}: it needs its sizes now. Trace the function with fixed sizes."
            ) from error


class Task(NamedTuple):
    """A rule to apply, for the outputs of a step."""

    step: ir.Step
    rule: Rule
    inputs: Sequence[ir.Value]
    params: Mapping[str, Any]
    wanted: Sequence[bool]


def plan(region: ir.Region) -> list[Task]:
    """What the outputs of a region need, in order."""
    if region.error is not None:
        raise region.error
    fold_constants(region)
    # A model has no effect but its outputs, so this drops more than an optimiser may.
    needed, uses = set(region.outputs), region.use_counts()
    tasks, lacking = [], []
    for step in reversed(region.steps):
        if not any(wanted := [x in needed for x in step.outputs]):
            continue
        match = find_match(step, uses)
        if match:
            tasks.append(Task(step, match.rule, match.inputs, {}, wanted))
        elif rule := find_rule(step.signature):
            tasks.append(Task(step, rule, step.inputs, step.params, wanted))
        else:
            lacking.append(step)
        needed.update((match or step).inputs)
    if lacking:
        raise _refusal(lacking[::-1])
    return tasks[::-1]


def _refusal(lacking: Sequence[ir.Step]) -> UnsupportedError:
    step = min(lacking, key=lambda step: (step.op in _INCIDENTAL, not step.op.capability))
    subject = f"{step.op.name} on {step.signature.dtype}"
    if step.op is _ASTYPE:
        subject += f" to {step.outputs[0].dtype}"
    if step.part_of:
        subject += f", a part of {step.part_of.name}"
    is_arithmetic = is_complex(step.signature) and not step.op.capability
    lack = "complex arithmetic" if is_arithmetic else "op that computes it"
    return UnsupportedError(
        f"to_onnx: cannot export {subject}, traced at {step.source}: ONNX has no {lack}. Do "
        "this step outside the exported function."
    )
