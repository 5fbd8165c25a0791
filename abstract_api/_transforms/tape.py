"""Reverse mode: a context that records ops so that their gradient rules can be run backwards."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.decompose import decompose
from abstract_api._array.manipulation import reshape_symbolic
from abstract_api._array.op import wrap, wrap_all
from abstract_api._array.rules import Step
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import Attrs
from abstract_api._core.cache import BoundedCache
from abstract_api._core.interfaces import AbstractContext, AbstractTensorHandle, Handles
from abstract_api._core.op import OpRecord, Signature
from abstract_api._core.source import SourceLine, on_behalf_of, user_line
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import Scope, active, execute_in
from abstract_api._transforms.higher_order import Derivatives, HigherOrderOp, Pullback, Tensors
from abstract_api._transforms.precision import all_widened, for_vjp, rounded_like
from abstract_api._transforms.sources import reached_by
from abstract_api._transforms.wrapping import DerivativeContext, DerivativeHandle

# Calling a named tuple's class runs Python code, and this does not.
_new = tuple.__new__


def run_vjp(step: Step, cotangents: Derivatives) -> Derivatives:
    """An op's gradient rule. A holomorphic op multiplies by the conjugate of its derivative."""
    op: Any = step.signature.op
    if op.multiple or step.signature.outputs[0].dtype in dt.HALF:
        step, cotangents = for_vjp(step, cotangents)
    if not op.holomorphic or step.signature.dtype not in dt.COMPLEX:
        return op.vjp(step, *cotangents)  # type: ignore[no-any-return]
    return _conjugates(op.vjp(step, *_conjugates(cotangents)))


def _conjugates(values: Derivatives) -> Derivatives:
    return [None if g is None else xp.conj(g) for g in values]


_Entry: TypeAlias = "tuple[str, SourceLine, Pullback | _Use, Handles, Handles]"
"""An op's name, its line, its way back, its inputs and its outputs."""
_Use: TypeAlias = "tuple[Signature, list[AbstractTensorHandle], list[bool]]"
"""An op's signature, the parent's handles for its inputs and outputs, and which are watched."""

_routine: BoundedCache[Hashable, Signature] = BoundedCache(16384)
"""The uses of ops that have been seen to need nothing but to be run and recorded."""


class TapeContext(DerivativeContext):
    """Runs each op in its parent, and remembers those that depend on a watched value."""

    def __init__(self, device: AbstractContext) -> None:
        super().__init__("grad", device)
        self._entries: list[_Entry] = []

    def watch(self, inner: AbstractTensorHandle, source: SourceLine) -> DerivativeHandle:
        """A handle for a value of the parent's, whose uses will be recorded."""
        handle = DerivativeHandle()
        handle.context = self
        handle.spec = inner.spec
        handle.inner = inner
        handle.source = source
        return handle

    def execute(self, op: OpRecord, inputs: Handles, attrs: Attrs) -> Handles:
        # Routine ops are spelled out: eager gradients of small models live or die by this.
        key: list[Hashable] = [op, attrs.key]
        inner, wanted = [], []
        handle: Any
        for handle in inputs:
            key.append(handle.spec)
            if handle.context is self:
                inner.append(handle.inner)
                wanted.append(True)
            else:
                inner.append(handle)
                wanted.append(False)
        signature = _routine.get(tuple(key))
        if signature is None or True not in wanted or self.closed or op.vjp is None:
            return super().execute(op, inputs, attrs)
        (result,) = (self.parent or inner[0].context).execute(op, tuple(inner), attrs)
        source = user_line(1)
        outputs = (self.watch(result, source),)
        inner.append(result)
        self._entries.append((op.name, source, (signature, inner, wanted), inputs, outputs))
        return outputs

    def apply(self, signature: Signature, inputs: Handles) -> Handles:
        op = signature.op
        if isinstance(op, HigherOrderOp):
            return self._apply_higher_order(op, signature, inputs)
        if op.vjp is None:
            return decompose(self, signature, inputs, "it has no gradient")
        attrs = signature.attrs
        if not (op.multiple or signature.equalities or attrs.key is None):
            _routine.put((op, attrs.key, *signature.inputs), signature)
        inner = tuple(map(self.unwrap, inputs))
        outputs = execute_in(self.parent, op, inner, attrs)
        use = signature, [*inner, *outputs], list(map(self.owns, inputs))
        return self.record(op.name, use, inputs, outputs)

    def _apply_higher_order(
        self, op: HigherOrderOp, signature: Signature, inputs: Handles
    ) -> Handles:
        device = inputs[0].device
        used = {op.name}.union(*(f.op_types for f in signature.functions.values()))
        if "while_loop" in used and op.unrolled and not self.tracer(inputs):
            # Only a tape can hold the steps of a loop whose length is not known beforehand.
            with Scope(self, device):
                if (results := op.unrolled(*map(wrap, inputs), **signature.params)) is not None:
                    return tuple(x.handle for x in results)
        wanted = tuple(map(self.owns, inputs))
        with Scope(self.parent, device):
            primals = [wrap(self.unwrap(handle)) for handle in inputs]
            results, pullback = op.linearize(primals, wanted, **signature.params)
            outputs = tuple(x.handle for x in results)
        watched = self.record(op.name, pullback, inputs, outputs)
        reached = reached_by(op.sources(True, **signature.params), wanted)
        return tuple(w if r else h for w, h, r in zip(watched, outputs, reached, strict=True))

    def record(
        self, name: str, rule: Pullback | _Use, inputs: Handles, outputs: Handles
    ) -> Handles:
        """Note that `rule` leads from the parent's `outputs` to `inputs`. Returns them, watched."""
        source = user_line()
        outputs = tuple(
            [self.watch(h, source) if h.spec.dtype in dt.FLOATING else h for h in outputs]
        )
        self._entries.append((name, source, rule, inputs, outputs))
        return outputs

    def discard(self) -> None:
        """Let go of the recorded values, which a tensor that escaped would keep alive."""
        self._entries.clear()

    def backward(
        self, outputs: Handles, cotangents: Derivatives, sources: Handles, *, keep: bool = False
    ) -> Derivatives:
        """The cotangent of each source. Without `keep`, this frees the tape as it goes."""
        pending: dict[AbstractTensorHandle, Tensor] = {}

        def accumulate(handles: Handles, found: Derivatives) -> None:
            for i, g in enumerate(found):
                if g is not None and (handle := handles[i]).context is self:
                    pending[handle] = widened(pending[handle]) + g if handle in pending else g

        accumulate(outputs, cotangents)
        entries = self._entries.copy() if keep else self._entries
        with on_behalf_of(None) as origin:
            while entries:
                origin.gradient_of, origin.source, rule, inputs, results = entries.pop()
                if pending.keys().isdisjoint(results):
                    continue
                arrived = [pending.pop(handle, None) for handle in results]
                if isinstance(rule, tuple):
                    signature, values, wanted = rule
                    tensors, count = wrap_all(values), len(inputs)
                    step = _new(Step, (signature, tensors[:count], tensors[count:], wanted))
                    accumulate(inputs, run_vjp(step, arrived))
                else:
                    accumulate(inputs, rule(arrived))
        return [_spelled_as(pending.get(handle), handle.spec) for handle in sources]


def _spelled_as(g: Tensor | None, spec: TensorSpec) -> Tensor | None:
    return g if g is None or g._handle.spec is spec else reshape_symbolic(g, spec.shape)


class Linearized:
    """One run of `f(*inputs)`, which gives a list of tensors, recorded for the way back."""

    def __init__(
        self,
        f: Callable[..., Tensors],
        inputs: Tensors,
        wanted: Sequence[bool],
        device: AbstractContext,
    ) -> None:
        self.tape = tape = TapeContext(device)
        source = user_line()
        pairs = zip(inputs, wanted, strict=True)
        self._sources = tuple(tape.watch(x.handle, source) if w else x.handle for x, w in pairs)
        try:
            self._results = tape.run(
                lambda *xs: tuple(y.handle for y in f(*xs)), inputs, self._sources
            )
        except BaseException:
            tape.discard()
            raise
        self.outputs = [wrap(tape.unwrap(handle)) for handle in self._results]

    def pull(self, cotangents: Derivatives, *, keep: bool = False) -> Derivatives:
        """The cotangents of the inputs. Only after a call with `keep` can there be another."""
        found = self.pull_unrounded(all_widened(cotangents), keep=keep)
        return rounded_like(found, wrap_all(self._sources))

    def pull_unrounded(self, cotangents: Derivatives, *, keep: bool = False) -> Derivatives:
        """`pull`, for a part of a longer way back. A 16-bit value's cotangent may be float32."""
        try:
            with Scope(active(), self.tape.device):
                return self.tape.backward(self._results, cotangents, self._sources, keep=keep)
        finally:
            if not keep:
                self.tape.discard()
