"""Running a function that spans devices, as compiled functions of one device with moves between.

    h = tanh(x); h2 = to_device(h, b); y = exp(h2 * 2)

becomes the three stages `h = call(x)`, `h2 = to_device(h, b)` and `y = call(h2)`. Control flow
whose functions span devices is a stage too. It is driven from Python, and those are cut likewise.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from abstract_api._array.conversion import CONSTANT, TO_DEVICE
from abstract_api._array.define.op import wrap_all
from abstract_api._core.attributes import Attrs
from abstract_api._core.host import HostArray
from abstract_api._core.interfaces import (
    AbstractContext,
    AbstractFunction,
    AbstractTensorHandle,
    Handles,
)
from abstract_api._core.op_record import OPS, Effect, OpRecord, Signature
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import Scope, dispatch, restoring_scope
from abstract_api._dispatch.transform import TransformContext
from abstract_api._plugins.registry import new_tracer
from abstract_api._support.call_site import SourceLine, on_behalf_of, user_line
from abstract_api._transforms.base.devices import SPANNING, output_devices, spanned_by


def drive_across_devices(op: OpRecord, inputs: Handles, attrs: Attrs) -> Handles | None:
    """The eager outputs of an op whose functions span devices. None if they do not."""
    spanned = spanned_by(op, attrs)
    return None if spanned is None else _drive(op, inputs, attrs, spanned.home)


@restoring_scope
def _drive(op: Any, inputs: Handles, attrs: Attrs, home: AbstractContext) -> Handles:
    signature = op.resolve(tuple([x.spec for x in inputs]), attrs)
    with Scope(None, home):
        results = (op.unrolled or op.decomposition)(*wrap_all(inputs), **signature.params)
        return tuple([y.handle for y in results])


def run_stages(function: AbstractFunction, inputs: Handles) -> Handles:
    """The eager outputs of a function that spans devices. It is cut once for each set of specs."""
    key = _Plan, *[x.spec for x in inputs]
    plan: _Plan = function.derived.get(key) or function.derived.put(key, _cut(function, key[1:]))
    values = dict(zip(plan.parameters, inputs, strict=True))
    for stage, last_read in zip(plan.stages, plan.last_read, strict=True):
        with Scope(None, stage.device):
            given = tuple([values[x] for x in stage.inputs])
            values.update(zip(stage.outputs, dispatch(stage.op, given, stage.attrs), strict=True))
        del given
        for value in last_read:
            del values[value]
    return tuple([values[y] for y in plan.outputs])


class _Value(AbstractTensorHandle):
    __slots__ = ("device",)
    device: AbstractContext


class _Step(NamedTuple):
    """An op of the function, or a stage."""

    signature: Signature
    device: AbstractContext
    inputs: Handles
    outputs: Handles
    source: SourceLine

    @property
    def op(self) -> OpRecord:
        return self.signature.op

    @property
    def attrs(self) -> Attrs:
        return self.signature.attrs


class _Plan(NamedTuple):
    parameters: Handles
    stages: list[_Step]
    last_read: list[list[AbstractTensorHandle]]
    """For each stage, the values to drop after it."""
    outputs: Handles


class _Lister(TransformContext):
    """Runs no op, and lists each with its device."""

    def __init__(self, home: AbstractContext) -> None:
        super().__init__("stages", home)
        self.steps: list[_Step] = []
        self._creations: dict[AbstractTensorHandle, _Step] = {}
        self._moves: dict[tuple[AbstractTensorHandle, int], Handles] = {}

    def home(self, device: AbstractContext) -> AbstractContext:
        return self

    def value(self, spec: TensorSpec, device: AbstractContext) -> AbstractTensorHandle:
        value = _Value()
        value.context, value.spec, value.device = self, spec, device
        return value

    def constant(self, array: HostArray) -> AbstractTensorHandle:
        return self.execute(CONSTANT, (), CONSTANT.bind({"value": array}))[0]

    def execute(self, op: OpRecord, inputs: Handles, attrs: Attrs) -> Handles:
        if op is not TO_DEVICE:
            return self._add(op, inputs, attrs, self.device)
        (x,), target = inputs, attrs["device"]
        if (key := (x, id(target))) not in self._moves:
            # A constant is made where it is wanted, and not carried there at every call.
            if made := self._creations.get(x):
                op, inputs, attrs = made.op, (), made.attrs
            self._moves[key] = self._add(op, inputs, attrs, target)
        return self._moves[key]

    def _add(self, op: OpRecord, inputs: Handles, attrs: Attrs, home: AbstractContext) -> Handles:
        signature = op.resolve(tuple([x.spec for x in inputs]), attrs)
        outputs = tuple(map(self.value, signature.outputs, output_devices(signature, inputs, home)))
        device = inputs[0].device if inputs else home
        self.steps.append(_Step(signature, device, inputs, outputs, user_line()))
        if not inputs and not op.multiple and signature.is_pure:
            self._creations[outputs[0]] = self.steps[-1]
        return outputs


def _cut(function: AbstractFunction, specs: Sequence[Any]) -> _Plan:
    devices = SPANNING[function]
    lister = _Lister(devices.home)
    parameters = tuple(map(lister.value, specs, devices.inputs))
    with Scope(lister, devices.home):
        outputs = function.inline(parameters)

    # Backwards, so that each group knows which of its values are read after it.
    stages, last_read, live = [], [], set(outputs)
    for group in reversed(_grouped(_needed(lister.steps, outputs))):
        stage = group[0] if _crosses(group[0]) else _call_of(function.name, group, live)
        stages.append(stage)
        last_read.append(list({*stage.inputs, *stage.outputs} - live))
        live.update(stage.inputs)
    return _Plan(parameters, stages[::-1], last_read[::-1], outputs)


def _needed(steps: Sequence[_Step], outputs: Iterable[AbstractTensorHandle]) -> list[_Step]:
    """Without the pure steps that lead to no output, so that nothing is moved in vain."""
    kept, live = [], set(outputs)
    for step in reversed(steps):
        if not (step.signature.is_pure and live.isdisjoint(step.outputs)):
            kept.append(step)
            live.update(step.inputs)
    return kept[::-1]


def _crosses(step: _Step) -> bool:
    return step.op is TO_DEVICE or spanned_by(step.op, step.attrs) is not None


def _grouped(steps: Sequence[_Step]) -> list[list[_Step]]:
    """The steps of each stage. A device's steps gather until another has to wait for them."""
    groups: list[list[_Step]] = []
    gathering: dict[int, list[_Step]] = {}
    gathered: set[AbstractTensorHandle] = set()

    def close(keys: Iterable[int]) -> None:
        for key in list(keys):
            groups.append(gathering.pop(key))
            gathered.difference_update(y for step in groups[-1] for y in step.outputs)

    for step in steps:
        here, crosses = id(step.device), _crosses(step)
        if any(op.effect is Effect.ORDERED for op in step.signature.all_ops):
            close(key for key in gathering if crosses or key != here)
        if crosses:
            close(dict.fromkeys(id(x.device) for x in step.inputs if x in gathered))
            groups.append([step])
        else:
            gathering.setdefault(here, []).append(step)
            gathered.update(step.outputs)
    close(gathering)
    return groups


def _call_of(name: str, group: Sequence[_Step], live: set[AbstractTensorHandle]) -> _Step:
    """A call of a function of these steps, which gives those of their values that are `live`."""
    first, made = group[0], [y for step in group for y in step.outputs]
    own = set(made)
    inputs = tuple(dict.fromkeys(x for step in group for x in step.inputs if x not in own))
    outputs = tuple(y for y in made if y in live)
    graph = new_tracer(first.device)
    handles = {x: graph.add_parameter(x.spec) for x in inputs}
    for step in group:
        with on_behalf_of(step.source):
            results = graph.execute(step.op, tuple(handles[x] for x in step.inputs), step.attrs)
        handles.update(zip(step.outputs, results, strict=True))
    call = OPS["call"]
    attrs = call.bind({"function": graph.finalize([handles[y] for y in outputs], name)})
    signature = call.resolve(tuple(x.spec for x in inputs), attrs)
    return _Step(signature, first.device, inputs, outputs, first.source)
