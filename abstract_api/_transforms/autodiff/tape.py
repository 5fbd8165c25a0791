"""Reverse mode: a context that records ops so that their gradient rules can be run backwards."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from abstract_api._array import namespace as xp
from abstract_api._array.define.decompose import decompose
from abstract_api._array.define.op import wrap, wrap_all
from abstract_api._array.define.rules import ForwardStep, is_linear, or_zeros, repeated_zero
from abstract_api._array.shape.manipulation import reshape_symbolic
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import Attrs
from abstract_api._core.default_float import default_dtype, maybe_double
from abstract_api._core.dims import bounds
from abstract_api._core.interfaces import AbstractContext, AbstractTensorHandle, Handles
from abstract_api._core.op_record import OpRecord, Signature
from abstract_api._core.shapes import element_count
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import Scope, active, execute_in
from abstract_api._support.cache import BoundedCache
from abstract_api._support.call_site import SourceLine, on_behalf_of, user_line
from abstract_api._transforms.autodiff.half_precision import all_widened, for_vjp, rounded_like
from abstract_api._transforms.autodiff.maybe_zero import added, plain, propagate_flags
from abstract_api._transforms.autodiff.transient import Restorer, Transients, UseOfTransients
from abstract_api._transforms.base.dependencies import reached_by
from abstract_api._transforms.base.higher_order import (
    AnyDerivative,
    AnyDerivatives,
    Derivatives,
    HigherOrderOp,
    MaybeZero,
    Pullback,
    Tensors,
)
from abstract_api._transforms.base.wrapping import DerivativeContext, DerivativeHandle

# Calling a named tuple's class runs Python code, and this does not.
_new = tuple.__new__


def run_vjp(step: ForwardStep, cotangents: Derivatives) -> Derivatives:
    """An op's gradient rule. A holomorphic op multiplies by the conjugate of its derivative."""
    op: Any = step.signature.op
    if maybe_double():
        with default_dtype(dt.float32):
            return run_vjp(step, cotangents)
    if op.vjp is None:
        return _transposed_jvp(step, cotangents)
    if op.multiple or step.signature.outputs[0].dtype in dt.HALF:
        step, cotangents = for_vjp(step, cotangents)
    if not op.holomorphic or step.signature.dtype not in dt.COMPLEX:
        return op.vjp(step, *cotangents)  # type: ignore[no-any-return]
    return _conjugates(op.vjp(step, *_conjugates(cotangents)))


def _transposed_jvp(step: ForwardStep, cotangents: Derivatives) -> Derivatives:
    """The vjp of an op that has only a jvp, which is linear: a tape transposes it."""
    op: Any = step.signature.op

    def jvp(*tangents: Tensor) -> Tensors:
        found = op.jvp(
            step, *(t if w else None for t, w in zip(tangents, step.wanted, strict=True))
        )
        return list(map(or_zeros, found, step.outputs))

    zeros = list(map(xp.zeros_like, step.inputs))
    new_tape = functools.partial(TapeContext, transposes=False)
    return Linearized(jvp, zeros, step.wanted, zeros[0].device, new_tape).vjp(cotangents)


def _conjugates(values: Derivatives) -> Derivatives:
    return [None if g is None else xp.conj(g) for g in values]


class TapeHandle(DerivativeHandle):
    """A watched value. The tape holds its `number`, and the value only if a rule will read it."""

    __slots__ = ("number",)
    number: int


_Numbers: TypeAlias = "Sequence[int | None]"
"""The numbers of some handles, with None for those that are not watched."""
_Entry: TypeAlias = "tuple[str, SourceLine, Pullback | _Use | UseOfTransients, _Numbers, _Numbers]"
"""An op's name, its source line, what its vjp needs, its inputs and its outputs."""
_Use: TypeAlias = "tuple[Signature, list[AbstractTensorHandle], list[bool]]"
"""An op's signature, the parent's handles for its inputs and outputs, and which are watched."""

_simple_uses: BoundedCache[Hashable, Signature] = BoundedCache(16384)
"""The uses of ops that need no promotion or other care, and so can take the fast path."""
# Below this many elements, keeping a value costs less than finding that no rule reads it.
_WORTH_DROPPING = 1 << 16


def _is_large(spec: TensorSpec) -> bool:
    return bool(bounds(element_count(spec.shape))[0] >= _WORTH_DROPPING)


def _unread(signature: Signature, wanted: Sequence[bool]) -> list[int]:
    """The large inputs and outputs, by position, of which the op's vjp needs only the shape."""
    op, specs = signature.op, signature.inputs + signature.outputs
    if is_linear(op):
        unread = [spec.dtype in dt.FLOATING for spec in specs]
    else:
        unread = [not wanted[1], not wanted[0], True] if op.bilinear else []
    return [i for i, flag in enumerate(unread) if flag and _is_large(specs[i])]


class TapeContext(DerivativeContext):
    """Runs each op in its parent, and remembers those that depend on a watched value."""

    def __init__(self, device: AbstractContext, transposes: bool = True) -> None:
        """With `transposes`, an op that has only a jvp gets its gradient by transposing that.

        The tape that does the transposing lacks it, or a jvp that calls its op would never end.
        """
        super().__init__("grad", device)
        self._transposes = transposes
        self._entries: list[_Entry] = []
        self._counter = itertools.count()
        self._stand_ins: dict[Hashable, AbstractTensorHandle] = {}
        self._transients: Transients | None = None

    def watch(self, inner: AbstractTensorHandle, source: SourceLine) -> TapeHandle:
        """A handle for a value of the parent's, whose uses will be recorded."""
        handle = TapeHandle()
        handle.number = next(self._counter)
        handle.context = self
        handle.spec = inner.spec
        handle.inner = inner
        handle.source = source
        return handle

    def execute(self, op: OpRecord, inputs: Handles, attrs: Attrs) -> Handles:
        # The fast path, inlined because it dominates the eager gradients of small models.
        key: list[Hashable] = [op, attrs.key]
        inner, wanted, numbers = [], [], []
        handle: Any
        for handle in inputs:
            key.append(handle.spec)
            if handle.context is self:
                inner.append(handle.inner)
                wanted.append(True)
                numbers.append(handle.number)
            else:
                inner.append(handle)
                wanted.append(False)
                numbers.append(None)
        if self._transients is not None:
            outputs = super().execute(op, inputs, attrs)
            self._transients.note(op, tuple(inner), attrs, tuple(map(self.unwrap, outputs)))
            return outputs
        signature = _simple_uses.get(tuple(key))
        if signature is None or True not in wanted or self.closed or op.vjp is None:
            return super().execute(op, inputs, attrs)
        (result,) = (self.parent or inner[0].context).execute(op, tuple(inner), attrs)
        source = user_line(1)
        output = self.watch(result, source)
        inner.append(result)
        self._entries.append(
            (op.name, source, (signature, inner, wanted), numbers, [output.number])
        )
        return (output,)

    def apply(self, signature: Signature, inputs: Handles) -> Handles:
        op = signature.op
        if isinstance(op, HigherOrderOp):
            return self._apply_higher_order(op, signature, inputs)
        if op.vjp is None and not (op.jvp and self._transposes):
            return decompose(self, signature, inputs, "it has no gradient")
        attrs, wanted = signature.attrs, list(map(self.owns, inputs))
        may_drop = _unread(signature, [False, False])
        if not (op.multiple or signature.equalities or attrs.key is None or may_drop):
            _simple_uses.put((op, attrs.key, *signature.inputs), signature)
        inner = tuple(map(self.unwrap, inputs))
        outputs = execute_in(self.parent, op, inner, attrs)
        values = [*inner, *outputs]
        # A graph needs no stand-ins, as its compiler frees what is not read.
        if may_drop and not self.tracer(inputs):
            for i in _unread(signature, wanted):
                values[i] = self._stand_in(values[i])
        return self.record(op.name, (signature, values, wanted), inputs, outputs)

    def for_shapes(self, values: Handles) -> Handles:
        """What to keep of `values` for a rule that reads only their specs."""
        if not any(_is_large(x.spec) for x in values) or self.tracer(values):
            return values
        return tuple(map(self._stand_in, values))

    def _stand_in(self, value: AbstractTensorHandle) -> AbstractTensorHandle:
        """A handle with the spec and the device of `value`, which holds no memory."""
        key = value.spec, value.device
        if key not in self._stand_ins:
            with Scope(None, self.device):
                self._stand_ins[key] = repeated_zero(wrap(value)).handle
        return self._stand_ins[key]

    def _apply_higher_order(
        self, op: HigherOrderOp, signature: Signature, inputs: Handles
    ) -> Handles:
        device = inputs[0].device
        has_while_loop = any(each.loops and each.branches for each in signature.all_ops)
        if has_while_loop and op.unrolled and not self.tracer(inputs):
            # Only a tape can hold the steps of a loop whose length is not known beforehand.
            with Scope(self, device):
                if (results := op.unrolled(*map(wrap, inputs), **signature.params)) is not None:
                    return tuple(x.handle for x in results)
        wanted = tuple(map(self.owns, inputs))
        with Scope(self.parent, device):
            primals = [wrap(self.unwrap(handle)) for handle in inputs]
            results, pullback = op.value_and_vjp(primals, wanted, **signature.params)
            outputs = tuple(x.handle for x in results)
        watched = self.record(op.name, pullback, inputs, outputs)
        reached = reached_by(op.dependencies(True, **signature.params), wanted)
        return tuple(w if r else h for w, h, r in zip(watched, outputs, reached, strict=True))

    def record(
        self, name: str, rule: Pullback | _Use, inputs: Handles, outputs: Handles
    ) -> Handles:
        """Record `rule` as the vjp from `outputs` to `inputs`. Returns the outputs, watched."""
        source = user_line()
        outputs = tuple(
            [self.watch(h, source) if h.spec.dtype in dt.FLOATING else h for h in outputs]
        )
        self._entries.append((name, source, rule, self._numbers(inputs), self._numbers(outputs)))
        return outputs

    def _numbers(self, handles: Sequence[Any]) -> _Numbers:
        return [handle.number if handle.context is self else None for handle in handles]

    @contextmanager
    def without_keeping(self, values: Handles, again: Callable[[], Handles]) -> Iterator[None]:
        """For the ops inside, keep none of `values`. The backward pass calls `again` for them.

        An op that holds a function, or has a custom rule, still keeps what it was given.
        """
        transients = Transients(tuple(map(self.unwrap, values)), again)
        first, outer, self._transients = len(self._entries), self._transients, transients
        try:
            yield
        finally:
            self._transients = outer
        for position in range(first, len(self._entries)):
            name, source, rule, inputs, outputs = self._entries[position]
            if not isinstance(rule, tuple):
                continue
            signature, handles, wanted = rule
            unread, kept = _unread(signature, wanted), list[Any](handles)
            for i, number in enumerate(map(transients.number_of, handles)):
                if number is not None and i not in unread:
                    kept[i] = number
            if int in map(type, kept):
                use = UseOfTransients(transients, signature, kept, wanted)
                self._entries[position] = name, source, use, inputs, outputs
        transients.drop()

    def discard(self) -> None:
        """Let go of the recorded values, which a tensor that escaped would keep alive."""
        self._entries.clear()

    def backward(
        self, outputs: Handles, cotangents: AnyDerivatives, leaves: Handles, *, keep: bool = False
    ) -> AnyDerivatives:
        """The cotangent of each of the `leaves`. Without `keep`, this frees the tape as it goes."""
        pending: dict[int | None, Any] = {}

        def accumulate(numbers: _Numbers, found: AnyDerivatives) -> None:
            for i, g in enumerate(found):
                if g is not None and (number := numbers[i]) is not None:
                    pending[number] = added(pending[number], g) if number in pending else g

        accumulate(self._numbers(outputs), cotangents)
        entries = self._entries.copy() if keep else self._entries
        restore = Restorer()
        with on_behalf_of(None) as origin:
            while entries:
                origin.gradient_of, origin.source, rule, inputs, results = entries.pop()
                if pending.keys().isdisjoint(results):
                    continue
                arrived = [pending.pop(number, None) for number in results]
                if isinstance(rule, UseOfTransients):
                    rule = restore(rule)
                if isinstance(rule, tuple):
                    signature, values, wanted = rule
                    tensors, count = wrap_all(values), len(inputs)
                    step = _new(ForwardStep, (signature, tensors[:count], tensors[count:], wanted))
                    if MaybeZero in map(type, arrived):
                        found = run_vjp(step, plain(arrived))
                        accumulate(inputs, propagate_flags(signature.op, arrived, found))
                    else:
                        accumulate(inputs, run_vjp(step, arrived))
                else:
                    accumulate(inputs, rule(arrived))
        pairs = zip(self._numbers(leaves), leaves, strict=True)
        return [_reshaped_to(pending.get(number), handle.spec) for number, handle in pairs]


def _reshaped_to(g: AnyDerivative, spec: TensorSpec) -> AnyDerivative:
    if isinstance(g, MaybeZero):
        return g._replace(value=reshape_symbolic(g.value, spec.shape))
    return g if g is None or g.spec is spec else reshape_symbolic(g, spec.shape)


class Linearized:
    """One run of `f(*inputs)`, which gives a list of tensors, recorded on a tape for its vjp."""

    def __init__(
        self,
        f: Callable[..., Tensors],
        inputs: Tensors,
        wanted: Sequence[bool],
        device: AbstractContext,
        new_tape: Callable[[AbstractContext], TapeContext] = TapeContext,
    ) -> None:
        self.tape = tape = new_tape(device)
        source = user_line()
        pairs = zip(inputs, wanted, strict=True)
        self._inputs = tuple(tape.watch(x.handle, source) if w else x.handle for x, w in pairs)
        try:
            self.results = tape.run(
                lambda *xs: tuple(y.handle for y in f(*xs)), inputs, self._inputs
            )
        except BaseException:
            tape.discard()
            raise
        self.outputs = [wrap(tape.unwrap(handle)) for handle in self.results]

    def vjp(self, cotangents: Derivatives, *, keep: bool = False) -> Derivatives:
        """The cotangents of the inputs. Only after a call with `keep` can there be another."""
        found = self.raw_vjp(all_widened(cotangents), keep=keep)
        return rounded_like(plain(found), wrap_all(self._inputs))

    def raw_vjp(self, cotangents: AnyDerivatives, *, keep: bool = False) -> AnyDerivatives:
        """`vjp`, inside a larger backward pass: it neither rounds to 16 bits nor drops flags."""
        try:
            with Scope(active(), self.tape.device):
                return self.tape.backward(self.results, cotangents, self._inputs, keep=keep)
        finally:
            if not keep:
                self.tape.discard()
