"""Replaying a function with exact shapes, into steps that a backend has kernels for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from abstract_api._compiler.kernels.constants import Constants
from abstract_api._compiler.kernels.folding import Folder
from abstract_api._compiler.kernels.schedule import Code, Step, Value, byte_size
from abstract_api._compiler.passes.cse import CommonSubexpressions
from abstract_api._compiler.passes.simplify import simplify
from abstract_api._compiler.passes.slice_gradients import PaddedSums
from abstract_api.backend import (
    OPS,
    AbstractFunction,
    Handles,
    ImmediateContext,
    Kernel,
    Signature,
    TensorSpec,
)
from abstract_api.backend.tracing import Scope, SourceLine, decompose_for, user_line
from abstract_graph._context import GraphContext

_NOWHERE = SourceLine("<compiled>", 0)


def lower(
    function: AbstractFunction, specs: tuple[TensorSpec, ...], target: ImmediateContext
) -> Code:
    """Code with no symbols, calls or missing kernels.

    Every op is inferred again, so sizes that do not fit raise what they would raise eagerly.
    """
    context = _Lowering(target)
    code = context.code
    for spec in specs:
        code.parameters.append(context.new_value(spec))
        code.parameters[-1].borrowed = True
    with Scope(None, context):
        code.outputs = function.inline(tuple(code.parameters))  # type: ignore[assignment]
    code.outputs = tuple(_own(code, value) for value in code.outputs)
    return code


def _own(code: Code, value: Value) -> Value:
    """A constant is returned as a copy, so that the results of two calls share nothing."""
    if (element := _repeated_constant(value)) is not None:
        step = code.new_step("broadcast_to", _own(code, element), shape=value.shape)
    else:
        step = code.new_step("copy", value) if value.constant else None
    if step is None:
        return value
    code.steps.append(step)
    return step.outputs[0]


def _repeated_constant(value: Value) -> Value | None:
    """The scalar that `value` is a broadcast of, as a frozen parameter's gradient is, or None."""
    spread = value.operands[0] if value.made_by("copy") else value
    element = spread.operands[0] if spread.made_by("broadcast_to") else None
    return element if element and element.constant and not element.shape else None


class _Lowering(GraphContext):
    """Each op is simplified, merged, decomposed or folded before the next one sees its result.

    So what one of those passes finds, the others can use, in one sweep.
    """

    def __init__(self, target: ImmediateContext) -> None:
        super().__init__()
        self.code = Code(target)
        self._kernels: dict[Signature, Kernel | None] = {}
        self._overridden: set[Signature] = set()
        self._constants = Constants(target, self.new_value)
        self._folder = Folder(target)
        self._sums = PaddedSums(self.emit)
        self._known = CommonSubexpressions()

    def new_value(self, spec: TensorSpec) -> Value:
        value = Value(spec)
        value.context = self
        value.source = _NOWHERE
        return value

    def emit(self, name: str, *inputs: Value, **attrs: Any) -> Value:
        """The result of an op that has one."""
        op = OPS[name]
        return self.execute(op, inputs, op.bind(attrs))[0]  # type: ignore[return-value]

    def add_node(self, signature: Signature, inputs: Any) -> Handles:
        if signature.op.name == "constant":
            return (self._constants.value_of(signature),)
        if signature not in self._kernels:
            # Asked first, so that an op which the backend refuses raises even if it could go.
            self._kernels[signature] = self.code.target.kernel(signature)
            if self.code.target.is_overridden(signature):
                self._overridden.add(signature)
        if (simpler := simplify(self.emit, signature, inputs)) is not None:
            return (simpler,)
        if signature.op.name == "add" and (update := self._sums.rewrite(signature, inputs)):
            return (update,)
        if (kernel := self._kernels[signature]) is None:
            with self._known.scope_of(signature):
                return decompose_for(self.code.target, self, signature, inputs)
        return self._known.get_or_make(signature, inputs, kernel, self._add_step)

    def _add_step(
        self, signature: Signature, inputs: tuple[Value, ...], kernel: Kernel
    ) -> tuple[Value, ...]:
        outputs = tuple([self.new_value(spec) for spec in signature.outputs])
        step = Step(signature, kernel, inputs, outputs, signature.op.multiple, source=user_line())
        step.is_own = signature not in self._overridden
        borrowed = step.may_alias and _borrows(signature, inputs)
        for value in outputs:
            value.signature, value.operands, value.borrowed = signature, inputs, borrowed
        if signature.op.name == "full":
            outputs[0].number = signature.params["fill_value"]
        elif signature.op.name in ("broadcast_to", "reshape", "permute_dims", "slice"):
            outputs[0].number = inputs[0].number
        if not self._folder.fold(step):
            self.code.steps.append(step)
        return outputs


def _borrows(signature: Signature, inputs: Sequence[Value]) -> bool:
    if signature.functions or byte_size(signature.outputs[0]) != byte_size(inputs[0].spec):
        return True
    return any(value.borrowed or value.constant for value in inputs)
