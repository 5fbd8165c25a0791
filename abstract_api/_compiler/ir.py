"""The IR: regions of steps on typed values. It knows no backend.

scale(%0: float32[3] owned, %1: float32[]):
    %2: float32[3] = multiply(%0, %1)
    return %2
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from abstract_api._core.interfaces import AbstractFunction
from abstract_api._core.op_record import OpRecord, Signature
from abstract_api._core.shapes import Equality
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.tracing import TracingTensorHandle
from abstract_api._support.call_site import SourceLine
from abstract_api._support.printable import printable
from abstract_api.errors import Error


class Value(TracingTensorHandle):
    """A parameter of a region, or the result of a step. It is defined once, and has a `spec`."""

    __slots__ = ("fill", "producer")
    producer: Step | None
    """The step that gives it. None for a parameter."""
    fill: Any
    """The number that every element is, if that is known. Otherwise None."""

    def __init__(self, spec: TensorSpec, producer: Step | None = None) -> None:
        self.spec = spec
        self.producer = producer
        self.fill = None

    def made_by(self, op: OpRecord) -> Step | None:
        """Its producer, if that is a use of `op`."""
        step = self.producer
        return step if step is not None and step.signature.op is op else None

    def __repr__(self) -> str:
        return f"<value {self.spec}>"


@dataclass(eq=False, repr=False, slots=True)
class Step:
    """One use of an op. Its inputs already have the dtypes that the op works in."""

    signature: Signature
    """The op, its attributes, and the specs of the inputs and outputs."""
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...] = ()
    source: SourceLine | None = None
    """The line that traced it. None if the compiler added it."""
    part_of: OpRecord | None = None
    """The composite that it was decomposed from, if any."""
    lower_regions: Callable[[], Mapping[str, Region]] | None = None
    """The cached function behind `regions`."""

    @classmethod
    def new(cls, signature: Signature, inputs: Sequence[Value]) -> Step:
        """A step with new values as its outputs."""
        step = Step(signature, tuple(inputs))
        step.outputs = tuple([Value(spec, step) for spec in signature.outputs])
        return step

    def replace(self, old: Step) -> None:
        """Take over the outputs and the source of `old`, which must then leave its region."""
        self.outputs, self.source = old.outputs, old.source
        for value in self.outputs:
            value.producer = self

    @property
    def op(self) -> OpRecord:
        """The op's record, which has its traits."""
        return self.signature.op

    @property
    def params(self) -> Mapping[str, Any]:
        """The attributes, normalised as a kernel gets them."""
        return self.signature.params

    @property
    def regions(self) -> Mapping[str, Region]:
        """For control flow, its functions by attribute name. They are lowered when first read."""
        return self.lower_regions() if self.lower_regions else {}

    def __repr__(self) -> str:
        return f"<step {self.op.name}>"


@dataclass(eq=False, repr=False)
class Region:
    """A function in the IR: steps in an order in which they can run. It reads nothing outside it.

    An output may be a parameter, a constant, a view of one, or the same value as another output.
    """

    function: AbstractFunction
    """What it was lowered from."""
    parameters: list[Value] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    outputs: tuple[Value, ...] = ()
    owned: frozenset[int] = frozenset()
    """The positions of the parameters that it may write over. It only borrows the others."""
    equalities: dict[Equality, SourceLine] = field(default_factory=dict)
    """What its steps assume about symbolic sizes, and where. With exact sizes there is nothing."""
    error: Error | None = None
    """For a branch or body that does not fit its inputs, what to raise if it is reached."""

    def walk(self) -> Iterator[Step]:
        """Every step, each followed by those of its regions."""
        for step in self.steps:
            yield step
            for region in step.regions.values():
                yield from region.walk()

    def use_counts(self) -> Counter[Value]:
        """How often each value is the input of a step, or an output of the region."""
        return Counter([*(value for step in self.steps for value in step.inputs), *self.outputs])

    def last_uses(self) -> dict[Value, int]:
        """The last step that makes or reads each value. For an output it is one past the end."""
        last = {v: i for i, step in enumerate(self.steps) for v in step.outputs + step.inputs}
        last.update(dict.fromkeys(self.outputs, len(self.steps)))
        return last

    def __str__(self) -> str:
        return "\n".join(map(printable, _lines(self, self.function.name, {})))

    def __repr__(self) -> str:
        return f"<region {self.function.name!r} of {len(self.steps)} steps>"


def byte_size(spec: TensorSpec) -> int:
    """The memory that an array of this spec takes."""
    return math.prod(spec.shape) * spec.dtype.numpy.itemsize


def _lines(region: Region, title: str, names: dict[Value, str]) -> Iterator[str]:
    def define(value: Value) -> str:
        names[value] = f"%{len(names)}"
        return f"{names[value]}: {value.spec}"

    parameters = (
        define(x) + " owned" * (i in region.owned) for i, x in enumerate(region.parameters)
    )
    yield f"{title}({', '.join(parameters)}):"
    for step in region.steps:
        functions = step.signature.functions
        shown = {k: v for k, v in step.params.items() if k not in functions}
        arguments = [
            *(names[x] for x in step.inputs),
            *(f"{k}={_shown(v)}" for k, v in shown.items()),
        ]
        results = ", ".join(map(define, step.outputs))
        yield f"    {results}{' = ' * bool(results)}{step.op.name}({', '.join(arguments)})"
        for name, inner in step.regions.items():
            yield from (f"        {line}" for line in _lines(inner, name, names))
    if region.error is not None:
        yield f"    raise {region.error!r}"
    else:
        yield f"    return {', '.join(names[x] for x in region.outputs)}".rstrip()


def _shown(attribute: Any) -> str:
    if isinstance(attribute, np.ndarray):
        return str(attribute.tolist()) if attribute.size <= 4 else "..."
    return repr(attribute) if isinstance(attribute, str) else str(attribute)
