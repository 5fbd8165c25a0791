"""Constant folding: running a step at compile time, with the kernel that would have run it."""

from __future__ import annotations

from abstract_api._compiler.kernels.schedule import Constant, Step, byte_size
from abstract_api.backend import Effect, ImmediateContext

# A folded result stays in memory as long as the function does.
_LARGEST = 1 << 20
_TOTAL = 1 << 26


class Folder:
    """Folds the steps of one function, within a budget of memory."""

    def __init__(self, target: ImmediateContext) -> None:
        self._target = target
        self._budget = _TOTAL

    def fold(self, step: Step) -> bool:
        """Whether the outputs of `step` have been made constants."""
        if not self._target.folds_constants:
            return False
        natives = []
        for value in step.inputs:
            if value.constant is None:
                return False
            natives.append(value.constant.native)
        signature = step.signature
        size = sum(map(byte_size, signature.outputs))
        # What may raise, print or loop has to do so at each call.
        if signature.op.effect is not Effect.PURE or signature.functions:
            return False
        if size > min(_LARGEST, self._budget):
            return False
        self._budget -= size
        results = self._target.guard(step.kernel)(*natives)
        for value, native in zip(
            step.outputs, results if step.multiple else [results], strict=True
        ):
            value.constant = Constant(native)
        return True
