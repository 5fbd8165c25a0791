"""The op that calls a converted callback. Its rules are the transforms of the caller's framework.

It is not registered, as no file can hold it and no backend needs a kernel for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from abstract_api._array import namespace as xp
from abstract_api._array.define.op import Op
from abstract_api._array.define.rules import ForwardStep, Lanes
from abstract_api._array.tensor import Tensor
from abstract_api._core.attributes import AttrType
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api._foreign.framework import ArrayFunction, Framework
from abstract_api._foreign.procedure import scattered
from abstract_api._transforms.base.higher_order import Derivatives, Tensors
from abstract_api._transforms.control.custom_rules import NATIVE_CALLBACK


class Callee(NamedTuple):
    """A function of a framework's arrays, which closes over none that is followed."""

    framework: Framework
    function: ArrayFunction
    outputs: Sequence[TensorSpec]
    linear: int = 0
    """How many of the last inputs it is linear in, as a vjp is in its cotangents."""

    def __repr__(self) -> str:
        return f"<a function of {self.framework.device}>"

    def apply(self, *inputs: Tensor) -> Tensors:
        """Call it on tensors."""
        return _OP.outputs(*inputs, callee=self)


def _vjp(step: ForwardStep, *cotangents: Tensor | None) -> Derivatives:
    callee: Callee = step.params["callee"]
    wanted, inputs = list(step.wanted), list(step.inputs)
    count, given = len(inputs), [g is not None for g in cotangents]
    first = count - callee.linear
    if not any(wanted[:first]):
        # The result is the same for any values here. A custom_jvp needs to see that it is linear.
        inputs[first:] = map(xp.zeros_like, inputs[first:])

    def pullback(*arrays: Any) -> Sequence[Any]:
        primals = arrays[:count]

        def of_wanted(*varied: Any) -> list[Any]:
            pairs = zip(scattered(varied, wanted), primals, strict=True)
            return list(
                compress(callee.function(*[x if v is None else v for v, x in pairs]), given)
            )

        return callee.framework.vjp(of_wanted, list(compress(primals, wanted)), arrays[count:])

    outputs = [x.spec for x in compress(inputs, wanted)]
    pairs = zip(cotangents, callee.outputs, strict=True)
    rounded = [xp.astype(g, spec.dtype, copy=False) for g, spec in pairs if g is not None]
    found = Callee(callee.framework, pullback, outputs, len(rounded)).apply(*inputs, *rounded)
    return scattered(found, wanted)


def _batch(lanes: Lanes) -> Tensors:
    callee: Callee = lanes.params["callee"]
    outputs = [spec_of((lanes.size, *spec.shape), spec.dtype) for spec in callee.outputs]
    function = callee.framework.vmap(callee.function, lanes.batched)
    return callee._replace(function=function, outputs=outputs).apply(*lanes.inputs)


_OP = Op(
    NATIVE_CALLBACK,
    ("*inputs",),
    attrs={"callee": AttrType("a converted callback", lambda value: value, cacheable=False)},
    dtype=lambda *given, callee: (given, [spec.dtype for spec in callee.outputs]),
    shape=lambda *specs, callee: [spec.shape for spec in callee.outputs],
    multiple=True,
    may_alias=True,
    driver=lambda signature, context: signature.params["callee"].function,
    vjp=_vjp,
    batch=_batch,
    holomorphic=False,
    widens=False,
)
