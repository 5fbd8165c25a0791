"""The op behind a linear layer, for 16-bit floats and padded rows. See `LINEAR`."""

from __future__ import annotations

from abstract_api._array import namespace as xp
from abstract_api._array.define.elementwise import sum_to
from abstract_api._array.define.inference import promoting
from abstract_api._array.define.op import define
from abstract_api._array.define.rules import ForwardStep, or_zeros
from abstract_api._array.nn.attention_masks import used_rows
from abstract_api._array.shape.manipulation import as_rows
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import BOOL
from abstract_api._core.shapes import Shape, unify
from abstract_api._core.specs import TensorSpec
from abstract_api.errors import ShapeError


def _shape(x: TensorSpec, weight: TensorSpec, *bias: TensorSpec, padded: bool) -> Shape:
    if not x.shape or len(weight.shape) != 2 or unify(x.shape[-1], weight.shape[1]) is None:
        raise ShapeError(f"the input {x} and the weight {weight} do not fit")
    for vector in bias:
        is_one_vector = len(bias) == len(vector.shape) == 1
        if not is_one_vector or unify(vector.shape[0], weight.shape[0]) is None:
            raise ShapeError(f"a weight {weight} takes one bias of shape [{weight.shape[0]}]")
    return *x.shape[:-1], weight.shape[0]


def _linear(x: Tensor, weight: Tensor, *bias: Tensor, padded: bool) -> Tensor:
    y = x @ weight.mT
    return y + bias[0] if bias else y


def _vjp(step: ForwardStep, g: Tensor) -> list[Tensor | None]:
    (x, weight, *bias), wanted = step.inputs, step.wanted
    if wanted[1] and step.params["padded"]:
        x = xp.where(xp.isfinite(x) | used_rows(g), x, 0)
    return [
        g @ weight if wanted[0] else None,
        as_rows(g).mT @ as_rows(x) if wanted[1] else None,
        *(sum_to(g, vector) if wanted[2] else None for vector in bias),
    ]


def _jvp(
    step: ForwardStep, by_x: Tensor | None, by_weight: Tensor | None, *by_bias: Tensor
) -> list[Tensor]:
    x, weight, *bias = step.inputs
    found = LINEAR(or_zeros(by_x, x), weight, *map(or_zeros, by_bias, bias))
    return [found if by_weight is None else found + x @ by_weight.mT]


LINEAR = define(
    "linear",
    "x weight *bias",
    attrs={"padded": BOOL.optional(False)},
    dtype=promoting(dt.REAL_FLOATING),
    shape=_shape,
    vjp=_vjp,
    jvp=_jvp,
    decomposition=_linear,
)
"""`x @ weight.T + bias`, which in 16 bits is rounded once.

With `padded`, a row whose cotangent is zero adds nothing to the weight's gradient, even a NaN.
"""
