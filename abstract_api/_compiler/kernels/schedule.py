"""What the passes work on: steps that call a backend's kernels, and the values between them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from abstract_api.backend import OPS, ImmediateContext, Kernel, Signature, TensorSpec
from abstract_api.backend.tracing import SourceLine
from abstract_graph._graph import GraphTensorHandle

UPDATES = frozenset(["update_slice", "scatter", "scatter_add", "scatter_max"])
"""The ops that give their first input with a part of it changed."""
_LOOPS = frozenset(["scan", "while_loop"])


class Value(GraphTensorHandle):
    """A parameter, a constant or the result of a step. Its shape is exact."""

    __slots__ = ("borrowed", "constant", "number", "operands", "signature")
    signature: Signature | None
    """The op that gave it, from `operands`."""
    operands: Sequence[Value]
    constant: Constant | None
    number: Any
    """The number that every element is, if that is known. Otherwise None."""
    borrowed: bool
    """Whether it may view a parameter, or memory of another size. Then a copy of it matters."""

    def __init__(self, spec: TensorSpec) -> None:
        self.spec = spec
        self.signature = self.constant = self.number = None
        self.operands = ()
        self.borrowed = False

    def made_by(self, name: str) -> bool:
        """Whether this is the result of the op of that name."""
        return self.signature is not None and self.signature.op.name == name


@dataclass(eq=False)
class Constant:
    """An array on the device. `source`, if any, is the host array that it was made from."""

    native: Any
    source: object = None


class Target(NamedTuple):
    """An input that is dead after its step."""

    value: Value
    checked: bool
    """Whether only the run can tell that nothing else sees that memory."""


@dataclass(eq=False, slots=True)
class Step:
    """One call of a kernel. If that stands for several ops, `signature` is the last one's."""

    signature: Signature
    kernel: Kernel
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    multiple: bool
    """Whether the kernel gives a sequence."""
    single_op: bool = True
    """Whether the kernel computes `signature` and nothing else."""
    is_own: bool = True
    """False if a plugin gave the kernel. Then none of the backend's may take its place."""
    room: Sequence[Value] | None = None
    """For a chain, the inputs that it could write over. Its kernel is first told which it may."""
    targets: Sequence[Target] = ()
    """The inputs that may be written over, the best first."""
    overwriting: Kernel | None = None
    """Unless it is a chain, the kernel that writes over a target."""
    source: SourceLine | None = None
    """The line that traced its first op. None if the compiler added it."""
    merged: tuple[str, ...] = ()
    """The names of the ops that it has taken in, before its last."""

    @property
    def ops(self) -> tuple[str, ...]:
        """The names of all the ops that it computes."""
        return *self.merged, self.signature.op.name

    @property
    def type(self) -> str | None:
        """The name of the op, if it is just one, and the backend's."""
        return self.signature.op.name if self.single_op and self.is_own else None

    @property
    def updated(self) -> list[Value]:
        """The input of which each result is a changed copy, if it is the backend's op for that."""
        positions = self.signature.op.updates if self.type else None
        return [self.inputs[i] for i in positions(len(self.inputs))] if positions else []

    @property
    def loops(self) -> bool:
        """Whether it is a loop, or holds one."""
        inner = (name for f in self.signature.functions.values() for name in f.op_types)
        return not _LOOPS.isdisjoint([self.signature.op.name, *inner])

    @property
    def is_elementwise(self) -> bool:
        """Whether it is one elementwise op, whose result is new memory."""
        return self.type is not None and self.signature.op.elementwise and not self.may_alias

    @property
    def may_alias(self) -> bool:
        """Whether a result may be a view of an input."""
        if self.is_own and set(self.ops) == {"astype"}:
            return self.inputs[0].dtype is self.outputs[0].dtype
        return self.room is None and self.signature.op.may_alias


@dataclass
class Code:
    """Steps in an order in which they can run on `target`."""

    target: ImmediateContext
    parameters: list[Value] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    outputs: tuple[Value, ...] = ()

    def use_counts(self) -> Counter[Value]:
        """How often each value is an input or an output."""
        return Counter([*(value for step in self.steps for value in step.inputs), *self.outputs])

    def last_uses(self) -> dict[Value, int]:
        """The last step that makes or reads each value. For an output it is one past the end."""
        last = {v: i for i, step in enumerate(self.steps) for v in step.outputs + step.inputs}
        last.update(dict.fromkeys(self.outputs, len(self.steps)))
        return last

    def new_step(self, name: str, *inputs: Value, **attrs: Any) -> Step | None:
        """A step for an op with one result, not yet placed. None if the backend has no kernel."""
        op = OPS[name]
        signature = op.resolve(tuple(value.spec for value in inputs), op.bind(attrs))
        kernel = self.target.kernel(signature)
        outputs, is_own = (Value(signature.outputs[0]),), not self.target.is_overridden(signature)
        return kernel and Step(signature, kernel, inputs, outputs, False, is_own=is_own)


def byte_size(spec: TensorSpec) -> int:
    """The memory that an array of this spec takes."""
    return math.prod(spec.shape) * spec.dtype.numpy.itemsize
