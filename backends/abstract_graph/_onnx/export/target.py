"""What the lowering keeps for ONNX, and the error that says which op stands in the way."""

from __future__ import annotations

from collections.abc import Sequence

from abstract_api.backend import OPS, AbstractContext, Handles, Signature, ir
from abstract_api.backend.tracing import user_line
from abstract_api.errors import TracingError, UnsupportedError
from abstract_graph._onnx.export.rule_table import find_rule, is_complex

_ASTYPE = OPS["astype"]
# These only prepare the operands of the op that the user wrote.
_INCIDENTAL = _ASTYPE, OPS["constant"], OPS["full"]


class OnnxTarget(ir.Target):
    """Keeps ops that have a rule. One that cannot be decomposed stays, as it may prove unused."""

    optimizes = False

    def keeps(self, signature: Signature) -> bool:
        stuck = not signature.op.decomposition or (
            is_complex(signature) and not signature.functions
        )
        return stuck or find_rule(signature) is not None

    def decompose(self, context: AbstractContext, signature: Signature, inputs: Handles) -> Handles:
        try:
            return super().decompose(context, signature, inputs)
        except TracingError as error:
            raise UnsupportedError(
                f"to_onnx: cannot export {signature.op.name} on {signature.dtype}, traced at "
                f"{user_line()}: it needs its sizes now. Trace the function with fixed sizes."
            ) from error


def steps_to_export(region: ir.Region) -> list[ir.Step]:
    """The steps that an output needs, each of which has a rule."""
    if region.error is not None:
        raise region.error
    # A model has no effect but its outputs, so this drops more than an optimiser may.
    needed, live = set(region.outputs), []
    for step in reversed(region.steps):
        if not needed.isdisjoint(step.outputs):
            live.append(step)
            needed.update(step.inputs)
    live.reverse()
    if lacking := [step for step in live if find_rule(step.signature) is None]:
        raise _refusal(lacking)
    return live


def _refusal(lacking: Sequence[ir.Step]) -> UnsupportedError:
    step = min(lacking, key=lambda step: (step.op in _INCIDENTAL, not step.op.capability))
    subject = f"{step.op.name} on {step.signature.dtype}"
    if step.op is _ASTYPE:
        subject += f" to {step.outputs[0].dtype}"
    if step.part_of:
        subject += f", a part of {step.part_of.name}"
    lack = "complex arithmetic" if is_complex(step.signature) else "op that computes it"
    return UnsupportedError(
        f"to_onnx: cannot export {subject}, traced at {step.source}: ONNX has no {lack}. Do "
        "this step outside the exported function."
    )
