"""Forward mode: a context whose handles carry a tangent."""

from __future__ import annotations

from collections.abc import Callable

from abstract_api._array import namespace as xp
from abstract_api._array.define.decompose import decompose
from abstract_api._array.define.op import wrap
from abstract_api._array.define.rules import ForwardStep, or_zeros
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.default_float import without_default
from abstract_api._core.interfaces import AbstractContext, AbstractTensorHandle, Handles
from abstract_api._core.op_record import Signature
from abstract_api._dispatch.scope import Scope, dispatch
from abstract_api._support.call_site import on_behalf_of, user_line
from abstract_api._transforms.autodiff.half_precision import all_widened, in_float32, rounded_like
from abstract_api._transforms.autodiff.maybe_zero import plain, propagate_flags
from abstract_api._transforms.autodiff.tape import Linearized, run_vjp
from abstract_api._transforms.base.higher_order import (
    AnyDerivative,
    AnyDerivatives,
    Derivatives,
    HigherOrderOp,
    MaybeZero,
    Tensors,
)
from abstract_api._transforms.base.wrapping import DerivativeContext, DerivativeHandle
from abstract_api.rtti import isa


class TangentHandle(DerivativeHandle):
    """A value, its tangent, and the flag of a `MaybeZero` tangent, all handles of the parent."""

    __slots__ = ("present", "tangent")
    tangent: AbstractTensorHandle
    present: AbstractTensorHandle | None

    def derivative(self) -> AnyDerivative:
        tangent = wrap(self.tangent)
        return tangent if self.present is None else MaybeZero(tangent, wrap(self.present))


class ForwardContext(DerivativeContext):
    """Runs each op in its parent, and its jvp rule after it."""

    def __init__(self, device: AbstractContext) -> None:
        super().__init__("jvp", device)

    def pair(self, x: Tensor, tangent: AnyDerivative) -> AbstractTensorHandle:
        """The handle for `x` with this tangent. The parent must be current."""
        inner = x.handle
        if tangent is None:
            return inner
        handle = TangentHandle()
        handle.context = self
        handle.spec = inner.spec
        handle.inner = inner
        handle.source = user_line()
        handle.present = None
        if isinstance(tangent, MaybeZero):
            handle.present = tangent.present.handle
            tangent = tangent.value
        fits = tangent.spec is inner.spec
        handle.tangent = (tangent if fits else xp.reshape(tangent, inner.shape)).handle
        return handle

    def split(self, handles: Handles) -> tuple[list[Tensor], AnyDerivatives]:
        """The values and the tangents."""
        tangents = [
            h.derivative() if isa(h, TangentHandle) and h.context is self else None for h in handles
        ]
        return [wrap(self.unwrap(handle)) for handle in handles], tangents

    def apply(self, signature: Signature, inputs: Handles) -> Handles:
        op = signature.op
        if not (op.jvp or op.vjp or isinstance(op, HigherOrderOp)):
            return decompose(self, signature, inputs, "it has no derivative")
        with Scope(self.parent, inputs[0].device):
            primals, tangents = self.split(inputs)
            if isinstance(op, HigherOrderOp):
                outputs, found = op.value_and_jvp(primals, tangents, **signature.params)
                return tuple(map(self.pair, outputs, found))
            results = dispatch(op, tuple(map(self.unwrap, inputs)), signature.attrs)
            outputs = list(map(wrap, results))
            step = ForwardStep(signature, primals, outputs, [t is not None for t in tangents])
            with on_behalf_of(user_line()._replace(gradient_of=op.name)):
                unflagged = without_default(_run_jvp, step, plain(tangents))
                found = propagate_flags(op, tangents, unflagged)
            return tuple(map(self.pair, outputs, found))


def _run_jvp(step: ForwardStep, tangents: Derivatives) -> Derivatives:
    rule = step.signature.op.jvp or _transposed_vjp
    if step.signature.outputs[0].dtype in dt.HALF and step.signature.op.wide_rules:
        found = rule(in_float32(step), *all_widened(tangents))
    else:
        found = rule(step, *tangents)
    return rounded_like(found, step.outputs)


def _transposed_vjp(step: ForwardStep, *tangents: Tensor | None) -> Derivatives:
    """The jvp of an op that has only a vjp, which is linear: its own vjp transposes it."""
    floating = [y.dtype in dt.FLOATING for y in step.outputs]

    def vjp(*cotangents: Tensor) -> Tensors:
        found = run_vjp(step, [g if f else None for g, f in zip(cotangents, floating, strict=True)])
        triples = zip(found, step.inputs, step.wanted, strict=True)
        return [or_zeros(g, x) for g, x, wanted in triples if wanted]

    zeros = list(map(xp.zeros_like, step.outputs))
    given = [t for t in tangents if t is not None]
    return Linearized(vjp, zeros, floating, step.inputs[0].device).vjp(given)


def flat_jvp(
    f: Callable[..., Tensors], inputs: Tensors, tangents: AnyDerivatives, device: AbstractContext
) -> tuple[Tensors, AnyDerivatives]:
    """The list of tensors that `f(*inputs)` gives, and their tangents."""
    context = ForwardContext(device)
    handles = tuple(map(context.pair, inputs, tangents))
    return context.split(context.run(lambda *xs: tuple(y.handle for y in f(*xs)), inputs, handles))
