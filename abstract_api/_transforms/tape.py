"""The tape: a context that records ops so that their gradient rules can be run in reverse."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from abstract_api._array import namespace as xp
from abstract_api._array.calls import CALL
from abstract_api._array.decompose import decompose, promote_inputs
from abstract_api._array.op import Step, wrap
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import Attrs
from abstract_api._core.interfaces import (
    AbstractContext,
    AbstractFunction,
    AbstractTensorHandle,
    Handles,
    escaped_handle,
)
from abstract_api._core.op import OpRecord, Signature
from abstract_api._core.source import SourceLine, on_behalf_of, user_line
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.immediate import ImmediateContext
from abstract_api._dispatch.scope import Scope, dispatch, execute_in
from abstract_api._dispatch.tracing import TracingContext
from abstract_api._dispatch.transform import TransformContext
from abstract_api._transforms.staging import StagingContext
from abstract_api.errors import TracingError
from abstract_api.rtti import dyn_cast, isa


class TapeHandle(AbstractTensorHandle):
    """A value that depends on what is being differentiated. `inner` is the parent's handle."""

    __slots__ = ("inner",)
    inner: AbstractTensorHandle

    @property
    def device(self) -> AbstractContext:
        return self.inner.device

    def value(self, purpose: str, *, export: bool = False) -> AbstractTensorHandle:
        if self.context.closed:
            raise escaped_handle(f"{user_line()}: {purpose}", self)
        value = self.inner.value(purpose, export=export)
        if export:
            raise TracingError(
                f"{user_line()}: {purpose} would cut {self.describe()} off from its gradient. "
                "If that is meant, pass it through ab.stop_gradient first."
            )
        return value

    def describe(self) -> str:
        return f"a {self.spec} made under grad"


_Rule = Callable[..., Sequence[Tensor | None]]


def _conjugated(vjp: _Rule) -> _Rule:
    """A holomorphic op multiplies a cotangent by the conjugate of its derivative."""
    return lambda step, *gs: [g if g is None else xp.conj(g) for g in vjp(step, *map(xp.conj, gs))]


class _Entry(NamedTuple):
    source: SourceLine | None
    vjp: _Rule
    params: Mapping[str, Any]
    inputs: Handles
    outputs: Handles


class TapeContext(TransformContext):
    """Runs each op in its parent, and remembers those that depend on a watched value."""

    def __init__(self, device: AbstractContext) -> None:
        super().__init__("grad", device)
        self._entries: list[_Entry] = []
        self.arguments: dict[int, tuple[Tensor, AbstractTensorHandle]] = {}
        """For the id of each differentiated tensor: its stand-in, and what that named at first."""

    def owns(self, handle: AbstractTensorHandle) -> bool:
        return handle.context is self

    # An argument may also be reached from outside. An assignment by either name shows in both.

    def read_outer(self, tensor: Tensor) -> AbstractTensorHandle:
        if id(tensor) in self.arguments:
            stand_in, first = self.arguments[id(tensor)]
            if (handle := self.read(stand_in)) is not first:
                return handle
        return super().read_outer(tensor)

    def write(self, tensor: Tensor, handle: AbstractTensorHandle) -> None:
        super().write(self.arguments.get(id(tensor), (tensor,))[0], handle)

    def watch(self, inner: AbstractTensorHandle) -> TapeHandle:
        """A handle for a value of the parent's, whose uses will be recorded."""
        handle = TapeHandle()
        handle.context = self
        handle.spec = inner.spec
        handle.inner = inner
        return handle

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
        if not op.differentiable or not any(s.dtype in dt.FLOATING for s in signature.outputs):
            return execute_in(self.parent, op, tuple(map(self.unwrap, inputs)), attrs)
        if any(spec.shape is None for spec in specs):
            raise TracingError(
                f"{op.name}: a gradient needs the rank of every operand. Give the parameter a "
                "shape, with None for each unknown size."
            )
        if signature.inputs != specs:
            inputs = promote_inputs(self, signature, inputs)
        if op.vjp is None:
            return self._without_rule(signature, inputs)
        outputs = execute_in(self.parent, op, tuple(map(self.unwrap, inputs)), attrs)
        vjp = _conjugated(op.vjp) if op.holomorphic and signature.dtype in dt.COMPLEX else op.vjp
        return self._record(op.name, vjp, signature.params, inputs, outputs)

    def _without_rule(self, signature: Signature, inputs: Handles) -> Handles:
        below = self.home(inputs[0].device)
        if signature.op is CALL and isa(below, ImmediateContext):
            return self._call_in_halves(signature.attrs["function"], inputs)
        if tracer := dyn_cast(below, TracingContext):
            tracer.assume(signature.equalities)
        return decompose(self, signature, inputs, "it has no gradient")

    def _call_in_halves(self, function: AbstractFunction, inputs: Handles) -> Handles:
        """Run a function as two compiled graphs, one now and one on the way back."""
        specs = tuple(handle.spec for handle in inputs)
        wanted = tuple(map(self.owns, inputs))
        key = "halves", specs, wanted
        forward, backward, reached = function._derived.get(key) or function._derived.put(
            key, _halves(function, specs, wanted, inputs[0].device)
        )
        results = execute_in(self.parent, CALL, tuple(map(self.unwrap, inputs)), forward)
        count = len(function.output_specs)

        def vjp(step: Step, *cotangents: Tensor) -> list[Tensor | None]:
            given = (*(g.handle for g in cotangents), *results[count:])
            found = iter(dispatch(CALL, given, backward))
            return [wrap(next(found)) if has_one else None for has_one in reached]

        return self._record(function.name, vjp, {}, inputs, results[:count])

    def _record(
        self,
        name: str,
        vjp: _Rule,
        params: Mapping[str, Any],
        inputs: Handles,
        inner_outputs: Handles,
    ) -> Handles:
        """Note that `vjp` leads from these outputs back to `inputs`. Returns them, watched."""
        outputs = tuple(
            [self.watch(h) if h.spec.dtype in dt.FLOATING else h for h in inner_outputs]
        )
        # Finding the line takes time, and only an enclosing transform can show it.
        source = user_line()._replace(gradient_of=name) if self.parent else None
        self._entries.append(_Entry(source, vjp, params, inputs, outputs))
        return outputs

    def close(self) -> None:
        """Stop recording, and hand assignments to outer tensors on. The parent must be current."""
        self.closed = True
        for tensor, handle in self.assigned.values():
            tensor._rebind(self.unwrap(handle))
        self.assigned.clear()
        self.arguments.clear()

    def discard(self) -> None:
        """Let go of the recorded values."""
        self._entries.clear()

    def backward(
        self, outputs: Handles, cotangents: Sequence[Tensor], sources: Handles
    ) -> list[Tensor | None]:
        """The cotangent of each source, or None where it is zero. This uses the tape up."""
        pending: dict[AbstractTensorHandle, Tensor] = {}

        def accumulate(handle: AbstractTensorHandle, g: Tensor | None) -> None:
            if g is not None and handle.context is self:
                earlier = pending.get(handle)
                pending[handle] = g if earlier is None else earlier + g

        for output, cotangent in zip(outputs, cotangents, strict=True):
            accumulate(output, cotangent)
        unwrap = self.unwrap
        while self._entries:
            source, vjp, params, inputs, results = self._entries.pop()
            arrived = [pending.pop(handle, None) for handle in results]
            if all(g is None for g in arrived):
                continue
            step = Step(
                [wrap(unwrap(handle)) for handle in inputs],
                [wrap(unwrap(handle)) for handle in results],
                params,
                [handle.context is self for handle in inputs],
            )
            if len(arrived) > 1:
                pairs = zip(arrived, step.outputs, strict=True)
                arrived = [xp.zeros_like(y) if g is None else g for g, y in pairs]
            with on_behalf_of(source):
                for handle, g in zip(inputs, vjp(step, *arrived), strict=True):
                    accumulate(handle, g)
        return [pending.get(handle) for handle in sources]


def _halves(
    function: AbstractFunction,
    specs: tuple[TensorSpec, ...],
    wanted: tuple[bool, ...],
    device: AbstractContext,
) -> tuple[Attrs, Attrs, list[bool]]:
    """The attributes that call the forward and the backward half, and which inputs are reached.

    The backward half is traced inside the forward one. What it captures is exactly what it needs,
    and the forward half returns that after its own outputs.
    """
    with Scope(None, device), StagingContext(device).running() as outer:
        parameters = map(outer.graph.add_parameter, specs)
        tape = TapeContext(device)
        inputs = tuple(tape.watch(h) if w else h for h, w in zip(parameters, wanted, strict=True))
        with Scope(tape, device):
            outputs = function.inline(inputs)
        with StagingContext(device).running() as inner:
            cotangents = [wrap(inner.graph.add_parameter(output.spec)) for output in outputs]
            gradients = tape.backward(outputs, cotangents, inputs)
            found = [g.handle for g in gradients if g is not None]
            backward = inner.graph.finalize(found, f"{function.name}.backward")
        kept = [*map(tape.unwrap, outputs), *(tensor.handle for tensor in inner.captured)]
        forward = outer.graph.finalize(kept, f"{function.name}.forward")
    reached = [g is not None for g in gradients]
    return CALL.bind({"function": forward}), CALL.bind({"function": backward}), reached
