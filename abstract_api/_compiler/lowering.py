"""Lowering: replaying a function into the IR, as steps that a target keeps."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from abstract_api._array.conversion import CONSTANT
from abstract_api._array.creation import FULL
from abstract_api._array.define.decompose import promote_inputs
from abstract_api._compiler.ir import Region, Step, Value
from abstract_api._compiler.passes.cse import CommonSubexpressions
from abstract_api._compiler.passes.dead_code import remove_dead_code
from abstract_api._compiler.passes.half_backward import narrow_backward_ops
from abstract_api._compiler.passes.hoist_reads import hoist_reads
from abstract_api._compiler.passes.simplify import Simplifier
from abstract_api._compiler.passes.slice_gradients import SliceGradients
from abstract_api._compiler.passes.transposes import absorb_transposes
from abstract_api._compiler.target import Target
from abstract_api._core.attributes import Attrs
from abstract_api._core.dims import symbols
from abstract_api._core.host import HostArray
from abstract_api._core.interfaces import AbstractFunction, Handles, foreign_handle
from abstract_api._core.op_record import OpRecord, Signature
from abstract_api._core.shapes import Equality, collect_equalities
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import Scope, restoring_scope
from abstract_api._dispatch.tracing import TracingContext
from abstract_api._support.call_site import SourceLine, user_line
from abstract_api.errors import ArgumentError, Error
from abstract_api.rtti import isa

# The passes over a whole region, in order. Each is followed by the removal of dead code.
PASSES = narrow_backward_ops, absorb_transposes, hoist_reads

_NOWHERE = SourceLine("<compiled>", 0)


def lower(
    function: AbstractFunction,
    specs: Sequence[TensorSpec] | None = None,
    target: Target | None = None,
    *,
    owned: Iterable[int] = (),
) -> Region:
    """`function` in the IR, for inputs of these specs: by default, those that it was traced with.

    Calls are inlined, and ops that `target` does not keep are decomposed. Every op is inferred
    again, so sizes that do not fit raise what they would raise eagerly. `owned` numbers the
    parameters that the region may write over.
    """
    if not isa(function, AbstractFunction):
        raise ArgumentError(f"lower takes a function from ab.trace, not {function!r:.80}")
    if not isinstance(specs, Sequence | None) or not isinstance(owned, Iterable):
        raise ArgumentError(
            f"lower: `specs` and `owned` are lists, not {specs!r:.80} and {owned!r}"
        )
    specs, target = tuple(function.input_specs if specs is None else specs), target or Target()
    if not isinstance(target, Target):
        raise ArgumentError(f"lower: `target` must be a Target, not {target!r:.80}")
    if len(specs) != len(function.input_specs) or not all(type(s) is TensorSpec for s in specs):
        count = len(function.input_specs)
        raise ArgumentError(f"lower: {function.name} needs {count} TensorSpecs, not {specs!r:.200}")
    if target.optimizes and any(s.shape is None or symbols(s.shape) for s in specs):
        raise ArgumentError(
            f"lower: the passes need exact sizes, not {', '.join(map(str, specs))}. Give `specs`, "
            "or a target whose `optimizes` is False."
        )
    region = Region(function, owned=frozenset(owned))
    if not region.owned <= set(range(len(specs))):
        raise ArgumentError(f"lower: {function.name} has no parameters {sorted(region.owned)}")
    with collect_equalities():  # The steps record those that matter.
        function.infer(specs)
    _fill(region, specs, target)
    return region


@restoring_scope
def _fill(region: Region, specs: Sequence[TensorSpec], target: Target) -> None:
    context = _Lowering(region, target)
    with Scope(None, context):
        outputs: Any = region.function.inline(tuple(map(context.add_parameter, specs)))
    region.outputs, context.closed = tuple(outputs), True
    if target.optimizes:
        remove_dead_code(region)
        for run in PASSES:
            steps = region.steps
            run(region, target)
            if region.steps != steps:
                remove_dead_code(region)


def _regions(signature: Signature, target: Target) -> dict[str, Region]:
    assert signature.op.regions is not None
    regions = {}
    for name, (specs, carries) in signature.op.regions(signature).items():
        region = regions[name] = Region(signature.params[name], owned=frozenset(range(carries)))
        try:
            _fill(region, specs, target)
        except Error as error:  # As in Python, a branch that is not taken does no harm.
            region.steps, region.error = [], error
    return regions


class _Lowering(TracingContext):
    """Appends to a region. An op is simplified, merged or decomposed before the next one arrives.

    So what one of those rewrites finds, the others can use, in a single sweep.
    """

    def __init__(self, region: Region, target: Target) -> None:
        super().__init__("graph")
        self._region = region
        self._target = target
        self._composite: OpRecord | None = None
        """The outermost composite that is being decomposed."""
        self._simplifier = Simplifier(self._emit)
        self._slice_gradients = SliceGradients(self._emit)
        self._known = CommonSubexpressions()

    def add_parameter(self, spec: TensorSpec) -> Value:
        value = Value(spec)
        value.context, value.source = self, _NOWHERE
        self._region.parameters.append(value)
        return value

    def constant(self, array: HostArray) -> Value:
        return self._emit(CONSTANT, value=array)

    def assume(self, equalities: Iterable[Equality]) -> None:
        for equality in equalities:
            self._region.equalities.setdefault(equality, user_line())

    def finalize(self, outputs: object, name: str = "function") -> NoReturn:
        raise self._not_tracing("finalize")

    def _emit(self, op: OpRecord, *inputs: Value, **attrs: Any) -> Value:
        return self.execute(op, inputs, op.bind(attrs))[0]  # type: ignore[return-value]

    def execute(self, op: OpRecord, inputs: Any, attrs: Attrs) -> Handles:
        for value in inputs:
            if value.context is not self or self.closed:
                raise foreign_handle(op.name, self, value)
        specs = tuple([value.spec for value in inputs])
        signature = op.resolve(specs, attrs)
        if signature.inputs != specs:
            inputs = promote_inputs(self, signature, inputs)
        self.assume(signature.equalities)
        # Asked first, so that an op which the target refuses raises even if it could be dropped.
        is_kept = op is CONSTANT or self._target.keeps(signature)
        if not self._target.optimizes:
            return (self._append if is_kept else self._decompose)(signature, inputs)
        simpler = self._simplifier.rewrite(signature, inputs)
        if simpler := simpler or self._slice_gradients.rewrite(signature, inputs):
            return (simpler,)
        if is_kept:
            return self._known.get_or_make(signature, inputs, self._append)
        with self._known.scope_of(op):
            return self._decompose(signature, inputs)

    def _decompose(self, signature: Signature, inputs: Handles) -> Handles:
        outer = self._composite
        self._composite = outer or (None if signature.functions else signature.op)
        results = self._target.decompose(self, signature, inputs)
        self._composite = outer
        return results

    def _append(self, signature: Signature, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        op, step = signature.op, Step.new(signature, inputs)
        step.source, step.part_of = user_line(), self._composite
        for value in step.outputs:
            value.context, value.source = self, step.source
        if op.rearranges:
            step.outputs[0].fill = inputs[0].fill
        elif op is FULL:
            step.outputs[0].fill = signature.params["fill_value"]
        elif op is CONSTANT and signature.params["value"].size == 1:
            step.outputs[0].fill = signature.params["value"].item()
        elif op.regions:
            step.lower_regions = functools.cache(
                functools.partial(_regions, signature, self._target)
            )
        if op.may_alias and self._target.optimizes:
            self._simplifier.note_view(step)
        self._region.steps.append(step)
        return step.outputs
