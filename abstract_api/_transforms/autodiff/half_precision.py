"""The derivatives of 16-bit floats, which are computed and added up in float32.

The cotangent of a 16-bit value may be float32. It is rounded where a gradient is handed out, and
for the rules that are quicker in bfloat16, as that of a matrix product is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.rules import ForwardStep, again, is_linear
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api._transforms.base.higher_order import Derivatives, Tensors

_D = TypeVar("_D")


def all_widened(derivatives: Sequence[_D]) -> list[_D]:
    """These derivatives, with the 16-bit ones as float32."""
    return tree.map(widened, list(derivatives))  # type: ignore[no-any-return]


def widened_spec(spec: TensorSpec) -> TensorSpec:
    """The spec that a tensor has once it is `widened`."""
    return spec_of(spec.shape, dt.float32) if spec.dtype in dt.HALF else spec


def rounded_like(derivatives: Derivatives, values: Tensors) -> list[Tensor | None]:
    """These derivatives, each with the dtype of its value."""
    return [
        g if g is None or g.spec is x.spec else xp.astype(g, x.dtype, copy=False)
        for g, x in zip(derivatives, values, strict=True)
    ]


def in_float32(step: ForwardStep) -> ForwardStep:
    """A step as if it had run in float32, so that no slope is of a rounded result."""
    inputs = list(map(widened, step.inputs))
    if step.signature.op.bilinear:  # Its rules do not read the result.
        return step._replace(inputs=inputs)
    changed = {"dtype": None} if "dtype" in step.signature.attrs else {}
    return step._replace(inputs=inputs, outputs=[again(step.signature, inputs, changed)])


def for_vjp(step: ForwardStep, cotangents: Derivatives) -> tuple[ForwardStep, Derivatives]:
    """A step with 16-bit results and their cotangents, in the dtypes that its rule is to get."""
    op = step.signature.op
    if op.wide_rules:
        return in_float32(step), all_widened(cotangents)
    if op.plugin is None and step.signature.dtype is dt.float16 and not is_linear(op):
        # Cotangents are often too small for float16, even where the gradient is not.
        inputs, outputs = all_widened(step.inputs), all_widened(step.outputs)
        return step._replace(inputs=inputs, outputs=outputs), all_widened(cotangents)
    # These take either dtype. A plugin may have kernels for just the one that its op ran in.
    if (op.elementwise or is_linear(op)) and op.plugin is None:
        return step, cotangents
    return step, rounded_like(cotangents, step.outputs)
