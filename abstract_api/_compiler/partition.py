"""Partitioning: cutting out of a region the runs of steps that an executor has chosen.

a = exp(x * 2)          a = call(x)         # exp(x * 2), by the executor
b = sort(a)       ->    b = sort(a)
y = sum(b * b)          y = call(b)         # sum(b * b), by the executor
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from abstract_api._compiler.ir import Region, Step, Value
from abstract_api._compiler.passes.dead_code import remove_dead_code
from abstract_api._core.interfaces import AbstractFunction, Handles
from abstract_api._core.op_record import OPS
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import dispatch
from abstract_api._support.call_site import on_behalf_of


class Part(AbstractFunction):
    """Some steps of a region, as a function that is to be compiled by `executor`."""

    def __init__(self, region: Region, executor: str | None) -> None:
        specs = (tuple(x.spec for x in values) for values in (region.parameters, region.outputs))
        super().__init__(region.function.name, *specs)
        self.region = region
        self.executor = executor

    def inline(self, inputs: Handles) -> Handles:
        values = dict(zip(self.region.parameters, inputs, strict=True))
        for step in self.region.steps:
            with on_behalf_of(step.source):
                results = dispatch(
                    step.op, tuple(values[x] for x in step.inputs), step.signature.attrs
                )
            values.update(zip(step.outputs, results, strict=True))
        return tuple(values[y] for y in self.region.outputs)

    def infer(self, specs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        return self.output_specs

    @property
    def op_types(self) -> frozenset[str]:
        signatures = {step.signature for step in self.region.steps}
        return frozenset(op.name for signature in signatures for op in signature.all_ops)


def runs_without(region: Region, lacks: Callable[[Step], bool]) -> Iterator[list[Step]]:
    """The runs between the steps that an executor lacks, if they compute more than one thing."""
    for is_lacking, steps in itertools.groupby(region.steps, lacks):
        run = list(steps)
        if not is_lacking and sum(not (_is_source(s) or s.op.rearranges) for s in run) > 1:
            yield run


def partition(region: Region, runs: Iterable[Sequence[Step]], executor: str | None) -> None:
    """Replace each run of consecutive steps by a call of a `Part`."""
    last, owned = region.last_uses(), {region.parameters[i] for i in region.owned}
    positions = {step: i for i, step in enumerate(region.steps)}
    replacements: dict[Step, list[Step]] = {}
    for run in itertools.chain.from_iterable(map(_without_repeats, runs)):
        end = positions[run[-1]]
        part = _cut_out(region, run, {y for step in run for y in step.outputs if last[y] > end})
        writable = owned | {step.inputs[0] for step in run if step.op.updates}
        part.owned = frozenset(
            i for i, x in enumerate(part.parameters) if last[x] <= end and x in writable
        )
        attrs = OPS["call"].bind({"function": (function := Part(part, executor))})
        call = Step(
            OPS["call"].resolve(function.input_specs, attrs), tuple(part.parameters), part.outputs
        )
        for value in call.outputs:
            value.producer = call
        replacements.update((step, [step] if _is_source(step) else []) for step in run)
        replacements[run[-1]].append(call)
    region.steps = [new for step in region.steps for new in replacements.get(step, [step])]
    remove_dead_code(region)


def _without_repeats(run: Sequence[Step]) -> Iterator[Sequence[Step]]:
    """A step that repeats an earlier one starts a part, as lowering again would undo `remat`."""
    start, seen = 0, set[object]()
    for i, step in enumerate(run):
        key = step.signature, step.inputs
        if key in seen and not _is_source(step):
            yield run[start:i]
            start, seen = i, set()
        seen.add(key)
    yield run[start:]


def _is_source(step: Step) -> bool:
    return not (step.inputs or step.signature.functions) and step.signature.is_pure


def _cut_out(region: Region, run: Sequence[Step], needed: Collection[Value]) -> Region:
    """Each part has its own copy of a step with no inputs, such as a constant or a fill."""
    computed = [step for step in run if not _is_source(step)]
    made = {y for step in computed for y in step.outputs}
    read = dict.fromkeys(x for step in computed for x in step.inputs if x not in made)
    sources = {x: x.producer for x in read if x.producer and _is_source(x.producer)}
    outputs = tuple(y for step in computed for y in step.outputs if y in needed)
    parameters = [x for x in read if x not in sources]
    return Region(region.function, parameters, [*sources.values(), *computed], outputs)
