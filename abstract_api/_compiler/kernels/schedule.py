"""The schedule: a region whose steps are bound to one backend's kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from abstract_api._array.conversion import ASTYPE
from abstract_api._array.define.decompose import decompose_for
from abstract_api._compiler.ir import Region, Step, Value
from abstract_api._compiler.target import Target
from abstract_api._core.interfaces import AbstractContext, Handles
from abstract_api._core.op_record import OpRecord, Signature
from abstract_api._dispatch.immediate import ImmediateContext, Kernel


class KernelTarget(Target):
    """Keeps what `backend` has a kernel for."""

    def __init__(self, backend: ImmediateContext) -> None:
        self.backend = backend
        self._found: dict[Signature, tuple[Kernel | None, bool]] = {}

    def keeps(self, signature: Signature) -> bool:
        return self._find(signature)[0] is not None

    def decompose(self, context: AbstractContext, signature: Signature, inputs: Handles) -> Handles:
        return decompose_for(self.backend, context, signature, inputs)

    def bind(self, step: Step, signature: Signature | None = None) -> KernelCall:
        """The call for a step that is kept, perhaps with another signature."""
        signature = signature or step.signature
        kernel, is_own = self._find(signature)
        assert kernel is not None
        return KernelCall(
            *(signature, step.inputs, step.outputs, step.source),
            kernel=kernel,
            multiple=signature.op.multiple,
            is_own=is_own,
        )

    def _find(self, signature: Signature) -> tuple[Kernel | None, bool]:
        found = self._found.get(signature)
        if found is None:
            found = self.backend.kernel(signature), not self.backend.is_overridden(signature)
            self._found[signature] = found
        return found


@dataclass(eq=False)
class Constant:
    """An array on the device. `source`, if any, is the host array that it was made from."""

    native: Any
    source: object = None


class Candidate(NamedTuple):
    """An input that is dead after its call, which may therefore write over it."""

    value: Value
    checked: bool
    """Whether only the run can tell that nothing else sees its memory."""


@dataclass(eq=False, repr=False, slots=True)
class KernelCall(Step):
    """One call of a kernel. If it computes several ops, `signature` is the last one's."""

    _: KW_ONLY
    kernel: Kernel
    multiple: bool
    """Whether the kernel gives a sequence."""
    is_own: bool = True
    """False if a plugin gave the kernel. Then no pass may replace it by one of the backend's."""
    is_fused: bool = False
    """Whether the kernel does more than compute `signature`."""
    merged: tuple[OpRecord, ...] = ()
    """The ops that it computes before its last."""
    candidates: Sequence[Candidate] = ()
    """The inputs that may be written over, the best first."""
    overwriting: Kernel | None = None
    """The kernel that writes over a candidate."""

    @property
    def ops(self) -> tuple[OpRecord, ...]:
        """All the ops that it computes. The call of a part has none, as that counts its own."""
        return () if self.signature.op.calls else (*self.merged, self.signature.op)

    @property
    def plain_op(self) -> OpRecord | None:
        """The op, if the kernel is the backend's own for just that. A pass may then replace it."""
        return self.signature.op if self.is_own and not self.is_fused else None

    @property
    def updated(self) -> list[Value]:
        """The input of which each result is a changed copy, for a plain op that `updates`."""
        positions = self.signature.op.updates if self.plain_op else None
        return [self.inputs[i] for i in positions(len(self.inputs))] if positions else []

    @property
    def is_update(self) -> bool:
        """Whether its one result is its first input with a part changed, as a scatter's is."""
        return self.signature.op.updates is not None and not self.multiple and bool(self.plain_op)

    @property
    def loops(self) -> bool:
        """Whether it is a loop, or holds one."""
        return any(op.loops for op in self.signature.all_ops)

    @property
    def may_alias(self) -> bool:
        """Whether a result may be a view of an input."""
        if self.signature.op is ASTYPE and self.is_own and set(self.ops) == {ASTYPE}:
            return self.inputs[0].dtype is self.outputs[0].dtype
        return self.signature.op.may_alias


@dataclass(eq=False, repr=False, kw_only=True)
class Schedule(Region):
    """Kernel calls in an order in which they can run. They read parameters and `constants`."""

    target: KernelTarget
    steps: list[KernelCall] = field(default_factory=list)  # type: ignore[assignment]
    constants: dict[Value, Constant] = field(default_factory=dict)

    @property
    def backend(self) -> ImmediateContext:
        """The context whose kernels these are."""
        return self.target.backend

    def new_call(self, op: OpRecord, *inputs: Value, **attrs: Any) -> KernelCall | None:
        """A call that is not placed yet, or None if the backend has no kernel for it."""
        step = self.target.new_step(op, *inputs, **attrs)
        return self.target.bind(step) if step else None
