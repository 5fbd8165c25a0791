"""A tape for transposing a jvp rule, which gives the gradient only if the rule is linear."""

from __future__ import annotations

from abstract_api._array.define.op import wrap_all
from abstract_api._array.define.rules import ForwardStep, is_linear
from abstract_api._array.math.comparisons import ISFINITE, ISINF, ISNAN
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import Attrs
from abstract_api._core.interfaces import Handles
from abstract_api._core.op_record import Effect, OpRecord, Signature
from abstract_api._support.call_site import user_line
from abstract_api._transforms.autodiff.tape import TapeContext, run_vjp
from abstract_api._transforms.base.dependencies import depends_on
from abstract_api._transforms.base.higher_order import HigherOrderOp
from abstract_api.errors import UnsupportedError

_SAME_FOR_ALL_NUMBERS = ISFINITE, ISINF, ISNAN


class LinearTape(TapeContext):
    """Watches tangents, and refuses an op that is not linear in them."""

    def execute(self, op: OpRecord, inputs: Handles, attrs: Attrs) -> Handles:
        wanted = list(map(self.owns, inputs))
        is_harmless = op in _SAME_FOR_ALL_NUMBERS or op.effect is Effect.ORDERED
        if any(wanted) and not is_harmless and not isinstance(op, HigherOrderOp):
            signature = op.resolve(tuple(x.spec for x in inputs), attrs)
            # An op without a vjp is decomposed, and its parts come here.
            if self.ignores(signature) or (op.vjp and not _is_linear_in(signature, wanted)):
                raise UnsupportedError(
                    f"{user_line()}: a gradient needs the rule of a custom_jvp to be linear in its "
                    f"tangents, and {op.name} is not. To change gradients, as by clipping, use "
                    "ab.custom_vjp."
                )
        return super().execute(op, inputs, attrs)


def _is_linear_in(signature: Signature, wanted: list[bool]) -> bool:
    """It is if its vjp reads the values of neither the `wanted` inputs nor the floating results."""
    op, inputs, outputs = signature.op, signature.inputs, signature.outputs
    if is_linear(op) or op.bilinear:
        return is_linear(op) or not all(wanted[:2])
    floating = [spec.dtype in dt.FLOATING for spec in outputs]

    def vjp(handles: Handles) -> Handles:
        xs, count = wrap_all(handles), len(outputs)
        step = ForwardStep(signature, xs[: len(inputs)], xs[len(inputs) : -count], wanted)
        found = run_vjp(
            step, [g if f else None for g, f in zip(xs[-count:], floating, strict=True)]
        )
        return tuple(g.handle for g, w in zip(found, wanted, strict=False) if w and g is not None)

    return not depends_on(vjp, inputs + outputs * 2, [*wanted, *floating, *[False] * len(outputs)])
