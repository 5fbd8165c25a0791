"""The derivatives of 16-bit floats, which are computed and added up in float32.

The cotangent of a 16-bit value may be float32. It is rounded where a rule needs 16 bits, as that
of a matrix product does, and where a gradient is handed out.
"""

from __future__ import annotations

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.rules import Step, again, is_linear
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api._transforms.higher_order import Derivatives, Tensors


def all_widened(derivatives: Derivatives) -> list[Tensor | None]:
    """These derivatives, with the 16-bit ones as float32."""
    return [None if g is None else widened(g) for g in derivatives]


def widened_spec(spec: TensorSpec) -> TensorSpec:
    """The spec that a tensor has once it is `widened`."""
    return spec_of(spec.shape, dt.float32) if spec.dtype in dt.HALF else spec


def rounded_like(derivatives: Derivatives, values: Tensors) -> list[Tensor | None]:
    """These derivatives, each with the dtype of its value."""
    return [
        g if g is None or g._handle.spec is x._handle.spec else xp.astype(g, x.dtype, copy=False)
        for g, x in zip(derivatives, values, strict=True)
    ]


def in_float32(step: Step) -> Step:
    """A step as if it had run in float32, so that no slope is of a rounded result."""
    inputs = list(map(widened, step.inputs))
    if step.signature.op.bilinear:  # Its rules do not read the result.
        return step._replace(inputs=inputs)
    changed = {"dtype": None} if "dtype" in step.signature.attrs else {}
    return step._replace(inputs=inputs, outputs=[again(step.signature, inputs, changed)])


def for_vjp(step: Step, cotangents: Derivatives) -> tuple[Step, Derivatives]:
    """A step with 16-bit results and their cotangents, in the dtypes that its rule is to get."""
    op = step.signature.op
    if op.wide_rules:
        return in_float32(step), all_widened(cotangents)
    # These take either dtype. A plugin may have kernels for just the one that its op ran in.
    if (op.elementwise or is_linear(op)) and op.plugin is None:
        return step, cotangents
    return step, rounded_like(cotangents, step.outputs)
