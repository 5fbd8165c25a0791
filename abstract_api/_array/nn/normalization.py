"""Layer, RMS and batch normalisation. Each has a backward op, for the sake of fused kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import checked_count, sizes_agree
from abstract_api._array.define.inference import promoting, promoting_each, same_shape
from abstract_api._array.define.op import Op, define, tensor_of
from abstract_api._array.define.rules import ForwardStep
from abstract_api._array.reduce.statistics import finite_peak
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import FLOAT
from abstract_api._core.shapes import Shape, element_count, format_shape, unify
from abstract_api._core.specs import TensorSpec
from abstract_api.errors import ShapeError


def conditioned(
    x: Tensor, axis: Sequence[int], *, centred: bool, eps: float = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """`(x - shift) * scale`, the shift and the scale, which suit the sums of squares along `axis`.

    The shift makes equal values exactly 0, and is itself 0 unless `centred`. The scale is a power
    of two that keeps the squares in range. It is 1 for ordinary values, and for tiny ones that
    `eps` outweighs. Derivatives take both as constants. `x` has at least 32 bits.
    """
    if centred:
        low, high = -finite_peak(-x, axis), finite_peak(x, axis)
        shift = xp.clip(xp.zeros_like(low), low, high)
        x, reach = x - shift, xp.maximum(high - shift, shift - low)
    else:
        reach = finite_peak(xp.abs(x), axis)
        shift = xp.zeros_like(reach)
    exponent = math.frexp(xp.finfo(x.dtype).max)[1]
    limit, step = 2.0 ** (exponent * 5 // 16), 2.0 ** (exponent * 11 // 16)
    scale = xp.where(reach > limit, 1 / step, xp.ones_like(reach))
    if abs(eps) < limit**-2:
        scale = xp.where(reach < 1 / limit, step, scale)
    return x * scale, shift, scale


def _normalization(name: str, *, centred: bool, by_channel: bool) -> Op:
    """Define an op with a weight, and if `centred` a bias, for each position along one axis.

    That is the last axis, which is normalised; or `by_channel`, axis 1, and all others are.
    """

    def shape(x: TensorSpec, *vectors: TensorSpec, eps: float) -> Shape:
        if len(x.shape) <= by_channel:
            raise ShapeError(f"needs {1 + by_channel} dimensions or more, not {x}")
        size = x.shape[1 if by_channel else -1]
        for vector in vectors:
            if len(vector.shape) != 1 or unify(vector.shape[0], size) is None:
                raise ShapeError(f"a {x} needs a weight and a bias of shape [{size}], not {vector}")
        return tuple(x.shape)

    def others(x: Tensor) -> list[int]:
        return [i for i in range(x.ndim) if i != (1 if by_channel else x.ndim - 1)]

    def normalized(x: Tensor) -> list[int]:
        return others(x) if by_channel else [x.ndim - 1]

    def mean(x: Tensor) -> Tensor:
        return xp.mean(x, axis=normalized(x), keepdims=True)

    def spread(vector: Tensor, x: Tensor) -> Tensor:
        return vector[(..., *[None] * (x.ndim - 2))] if by_channel else vector

    def standardized(x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
        """The standardised `x`, and 1 over its deviation as two factors, which do not underflow."""
        x, _, scale = conditioned(x, normalized(x), centred=centred, eps=eps)
        if centred:
            x = x - mean(x)
            x = x - mean(x)  # Again, for the first mean's rounding error.
        factor = 1 / xp.sqrt(mean(x * x) + eps * scale * scale)
        return x * factor, factor, scale

    def forward(x: Tensor, weight: Tensor, *bias: Tensor, eps: float) -> Tensor:
        y = standardized(x, eps)[0] * spread(weight, x)
        return y + spread(bias[0], x) if centred else y

    def backward(g: Tensor, x: Tensor, weight: Tensor, *, eps: float) -> tuple[Tensor, Tensor]:
        y, factor, scale = standardized(x, eps)
        h = g * spread(weight, x)
        across = h - y * mean(h * y)
        by_x = factor * (across - mean(h) if centred else across) * scale
        return by_x, xp.sum(g * y, axis=others(x))

    def backward_shapes(
        g: TensorSpec, x: TensorSpec, weight: TensorSpec, eps: float
    ) -> list[Shape]:
        same_shape(g, x)
        return [shape(x, weight, eps=eps), weight.shape]

    backward_op = define(
        f"{name}_backward",
        "g x weight",
        attrs={"eps": FLOAT},
        dtype=promoting_each(dt.REAL_FLOATING, 2),
        shape=backward_shapes,
        multiple=True,
        decomposition=backward,
    )

    def vjp(step: ForwardStep, g: Tensor) -> list[Tensor | None]:
        found = backward_op.outputs(g, *step.inputs[:2], **step.params)
        by_bias = xp.sum(g, axis=others(g)) if centred and step.wanted[2] else None
        return [*found, by_bias][: len(step.inputs)]

    return define(
        name,
        "x weight bias" if centred else "x weight",
        attrs={"eps": FLOAT},
        dtype=promoting(dt.REAL_FLOATING),
        shape=shape,
        vjp=vjp,
        decomposition=forward,
    )


def _or_filled(x: Tensor, shape: Shape, *given: Operand | None) -> list[Tensor]:
    """The weight and the bias, with ones and zeros for those that are missing."""
    fills: list[Callable[..., Tensor]] = [xp.ones, xp.zeros]
    return [
        fill(shape, dtype=x.dtype, device=x.device) if value is None else tensor_of(value, x)
        for value, fill in zip(given, fills, strict=False)
    ]


def _over_last_axes(op: Op, x: Operand, ndim: int, eps: float, *given: Operand | None) -> Tensor:
    x = tensor_of(x, *given)
    if not 1 <= checked_count(op.name, "ndim", ndim) <= x.ndim:
        raise ShapeError(f"{op.name}: cannot normalise the last {ndim} axes of a {x.spec}")
    shape = x.shape[-ndim:]
    parameters: list[Any] = _or_filled(x, shape, *given)
    if ndim == 1:
        return op(x, *parameters, eps=eps)
    for parameter in parameters:
        if not sizes_agree(x, parameter.shape, shape):
            raise ShapeError(
                f"{op.name}: a {x.spec} needs a weight and a bias of shape "
                f"{format_shape(shape)}, not {parameter.spec}"
            )
    flat = [xp.reshape(t, (*t.shape[:-ndim], element_count(shape))) for t in (x, *parameters)]
    return xp.reshape(op(*flat, eps=eps), x.shape)


LAYER_NORM = _normalization("layer_norm", centred=True, by_channel=False)


def layer_norm(
    x: Operand,
    /,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    eps: float = 1e-5,
    ndim: int = 1,
) -> Tensor:
    """`(x - mean) / sqrt(var + eps) * weight + bias`, over the last `ndim` axes."""
    return _over_last_axes(LAYER_NORM, x, ndim, eps, weight, bias)


RMS_NORM = _normalization("rms_norm", centred=False, by_channel=False)


def rms_norm(
    x: Operand, /, weight: Operand | None = None, *, eps: float = 1e-6, ndim: int = 1
) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the last `ndim` axes."""
    return _over_last_axes(RMS_NORM, x, ndim, eps, weight)


BATCH_NORM = _normalization("batch_norm", centred=True, by_channel=True)


def batch_norm(
    x: Operand, /, weight: Operand | None = None, bias: Operand | None = None, *, eps: float = 1e-5
) -> Tensor:
    """Like `layer_norm`, but for each channel along axis 1, over all the other axes."""
    x = tensor_of(x, weight, bias)
    return BATCH_NORM(x, *_or_filled(x, x.shape[1:2], weight, bias), eps=eps)
