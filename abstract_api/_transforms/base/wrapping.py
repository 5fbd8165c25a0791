"""The base of the transforms whose handles wrap their parent's: grad, jvp and vmap."""

from __future__ import annotations

import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from abstract_api._array.define.decompose import decompose, promote_inputs
from abstract_api._array.define.op import wrap_all
from abstract_api._array.tensor import (
    Tensor,
    copy_view,
    has_set_items,
    lock_of,
    note_set_items,
    rebind,
    stored_handle,
)
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import Attrs
from abstract_api._core.interfaces import (
    AbstractContext,
    AbstractTensorHandle,
    Handles,
    escaped_handle,
)
from abstract_api._core.op_record import OpRecord, Signature
from abstract_api._dispatch.scope import Scope, execute_in
from abstract_api._dispatch.tracing import TracingContext
from abstract_api._dispatch.transform import TransformContext
from abstract_api._support.call_site import SourceLine, user_line
from abstract_api._transforms.base.higher_order import HigherOrderOp
from abstract_api.errors import ArgumentError, TracingError
from abstract_api.rtti import dyn_cast, isa

_T = TypeVar("_T")
_shape_of, _dtype_of = operator.attrgetter("shape"), operator.attrgetter("dtype")


class WrappingHandle(AbstractTensorHandle):
    """A value that depends on a transform's arguments. `inner` is the parent's handle."""

    __slots__ = ("inner", "source")
    inner: AbstractTensorHandle
    source: SourceLine

    @property
    def device(self) -> AbstractContext:
        return self.inner.device

    def value(self, purpose: str, *, export: bool = False) -> AbstractTensorHandle:
        if self.context.closed:
            raise escaped_handle(f"{user_line()}: {purpose}", self)
        return self.inner.value(purpose, export=export)

    def describe(self) -> str:
        return f"a {self.spec} made under {self.context.name} at {self.source}"


def innermost(handle: AbstractTensorHandle) -> AbstractTensorHandle:
    """The handle under all wrappings. It has an extra axis for each `vmap` among them."""
    while isa(handle, WrappingHandle):
        handle = handle.inner
    return handle


class WrappingContext(TransformContext):
    """Applies its rules to the ops that have one of its handles as an input."""

    def unwrap(self, handle: Any) -> AbstractTensorHandle:
        """The parent's handle for this value."""
        return handle.inner if handle.context is self else handle  # type: ignore[no-any-return]

    def execute(self, op: OpRecord, inputs: Handles, attrs: Attrs) -> Handles:
        for handle in inputs:
            if handle.context is self:
                break
        else:
            return execute_in(self.parent, op, inputs, attrs)
        if self.closed:
            raise escaped_handle(op.name, handle)

        specs = tuple([handle.spec for handle in inputs])
        signature = op.resolve(specs, attrs)
        if self.ignores(signature):
            return execute_in(self.parent, op, tuple(map(self.unwrap, inputs)), attrs)
        if None in map(_shape_of, specs):
            raise TracingError(
                f"{op.name}: {self.name} needs the rank of every operand. Give the parameter a "
                "shape, with None for each unknown size."
            )
        if signature.equalities and (tracer := self.tracer(inputs)):
            tracer.assume(signature.equalities)
        if signature.inputs != specs and self.promotes(op):
            inputs = promote_inputs(self, signature, inputs)
        if isinstance(op, HigherOrderOp) and op.transparent and self.tracer(inputs):
            return decompose(self, signature, inputs, "")
        return self.apply(signature, inputs)

    def tracer(self, inputs: Handles) -> TracingContext | None:
        """The graph in which an op on these inputs would end up, if there is one."""
        return dyn_cast(self.home(inputs[0].device), TracingContext)

    def ignores(self, signature: Signature) -> bool:
        """Whether the op's outputs are constants to this transform, and so need no wrapping."""
        return False

    def promotes(self, op: OpRecord) -> bool:
        """Whether the op's inputs must be cast before `apply` sees them."""
        return True

    @abstractmethod
    def apply(self, signature: Signature, inputs: Handles) -> Handles:
        """Run an op on promoted inputs, of which this context owns at least one."""


class DerivativeHandle(WrappingHandle):
    """A value that depends on what is being differentiated."""

    __slots__ = ()

    def value(self, purpose: str, *, export: bool = False) -> AbstractTensorHandle:
        value = super().value(purpose, export=export)
        if export:
            raise TracingError(
                f"{user_line()}: {purpose} would cut {self.describe()} off from its gradient. "
                "Use this library's functions on it, such as ab.exp. If the cut is meant, pass it "
                "through ab.stop_gradient first, or read it with item() or tolist()."
            )
        return value


def is_differentiated(x: Tensor) -> bool:
    """Whether `x` depends on what a `grad` or a `jvp` is differentiating, with no trace between."""
    handle = x.handle
    while isa(handle, WrappingHandle):
        if isa(handle, DerivativeHandle):
            return True
        handle = handle.inner
    return False


class DerivativeContext(WrappingContext):
    """What the two modes of differentiation share."""

    def __init__(self, name: str, device: AbstractContext) -> None:
        super().__init__(name, device)
        # For the id of each differentiated tensor: its stand-in, and the stand-in's first handle.
        self._arguments: dict[int, tuple[Tensor, AbstractTensorHandle]] = {}
        self._originals: dict[int, Tensor] = {}
        # What each outer tensor named when it was first assigned to here.
        self._replaced: dict[int, AbstractTensorHandle] = {}

    def ignores(self, signature: Signature) -> bool:
        return not signature.op.differentiable or dt.FLOATING.isdisjoint(
            map(_dtype_of, signature.outputs)
        )

    # `f` may reach an argument through a closure too. An assignment by either name shows in both.

    def read_outer(self, tensor: Tensor) -> AbstractTensorHandle:
        if id(tensor) in self._arguments:
            stand_in, first = self._arguments[id(tensor)]
            if (handle := self.read(stand_in)) is not first:
                return handle
        return super().read_outer(tensor)

    def original(self, tensor: Tensor) -> Tensor:
        return super().original(self._originals.get(id(tensor), tensor))

    def write(self, tensor: Tensor, handle: AbstractTensorHandle) -> None:
        if not self.owns(stored_handle(tensor)):
            self._replaced.setdefault(id(tensor), stored_handle(tensor))
        super().write(self._arguments.get(id(tensor), (tensor,))[0], handle)

    def run(self, f: Callable[..., _T], arguments: Sequence[Tensor], handles: Handles) -> _T:
        """Call `f` on `handles`, which stand in for `arguments`. Then close, and assign back."""
        stand_ins = wrap_all(handles)
        for stand_in, x in zip(stand_ins, arguments, strict=True):
            copy_view(x, stand_in)
        given = list(map(stored_handle, arguments))
        pairs = zip(stand_ins, handles, strict=True)
        self._arguments = dict(zip(map(id, arguments), pairs, strict=True))
        self._originals = dict(zip(map(id, stand_ins), arguments, strict=True))
        try:
            with Scope(self, self.device):
                return f(*stand_ins)
        finally:
            self.closed = True
            assigned, self.assigned, self._arguments, self._originals = self.assigned, {}, {}, {}
            replaced, self._replaced = self._replaced, {}
            for key, (tensor, handle) in assigned.items():
                self._assign_back(tensor, replaced[key], handle)
            for x, old, stand_in, handle in zip(arguments, given, stand_ins, handles, strict=True):
                if stored_handle(stand_in) is not handle:
                    if sum(other is x for other in arguments) > 1:
                        raise ArgumentError(
                            "the function assigns to a tensor that it is differentiated by twice"
                        )
                    self._assign_back(x, old, stored_handle(stand_in))
                    if has_set_items(stand_in):
                        note_set_items(x)

    def _assign_back(
        self, tensor: Tensor, old: AbstractTensorHandle, new: AbstractTensorHandle
    ) -> None:
        with lock_of(tensor):
            if stored_handle(tensor) is not old:
                raise TracingError(
                    f"{user_line()}: a function under {self.name} assigned to a {old.spec} that "
                    "another thread has changed meanwhile. Return the value, and assign it outside."
                )
            rebind(tensor, self.unwrap(new))
