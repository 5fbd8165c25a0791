"""`Target`: what a consumer of the IR tells the lowering about itself."""

from __future__ import annotations

from typing import Any

from abstract_api._array.conversion import COPY
from abstract_api._array.define.decompose import decompose
from abstract_api._compiler.ir import Step, Value
from abstract_api._core.interfaces import AbstractContext, Handles
from abstract_api._core.op_record import OpRecord, Signature


class Target:
    """A consumer of the IR. This one keeps copies and what has no decomposition."""

    optimizes: bool = True
    """Whether the passes run. They need exact sizes."""

    def keeps(self, signature: Signature) -> bool:
        """Whether this use of an op stays one step. If not, it is decomposed."""
        return signature.op.decomposition is None or signature.op is COPY

    def decompose(self, context: AbstractContext, signature: Signature, inputs: Handles) -> Handles:
        """Give `context` the ops that compute a use which is not kept."""
        return decompose(context, signature, inputs, "the target does not keep it")

    def new_step(self, op: OpRecord, *inputs: Value, **attrs: Any) -> Step | None:
        """For a pass, a step that is in no region yet. None if the target would not keep it."""
        signature = op.resolve(tuple(value.spec for value in inputs), op.bind(attrs))
        return Step.new(signature, inputs) if self.keeps(signature) else None
