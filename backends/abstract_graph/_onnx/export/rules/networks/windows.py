"""Convolution and pooling, as ONNX's own ops. In float64 they are decomposed."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from abstract_api.backend import LONGEST_PLAIN_SUM, Signature, dtypes as dt, ir
from abstract_graph._onnx.export.carriers import widened
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import (
    NARROW_FLOATS,
    Match,
    Rule,
    Use,
    lowers,
    made_by,
    matches,
)
from abstract_graph._onnx.export.rules.networks.norms import is_per_channel
from abstract_graph._onnx.export.rules.scalars import apart
from abstract_graph._onnx.export.sizes import (
    Shape,
    are_fixed,
    is_empty,
    may_be_zero,
    reshape,
    size,
    vector,
)
from abstract_graph._onnx.export.translation import guarded

Ints = Sequence[int]

_NEAR_OVERFLOW = 1e38


def _has_elements(signature: Signature) -> bool:
    return not any(is_empty(x.shape) for x in (*signature.inputs, *signature.outputs))


def _expect_windows(use: Use, counts: Shape) -> None:
    """onnxruntime makes up a window where none fits."""
    for n in filter(may_be_zero, counts):
        message = f"{use.builder.origin} needs a window to fit its input"
        use.builder.expect(size(use.builder, n) > 0, message)


def _has_fixed_weight(signature: Signature) -> bool:
    return are_fixed(*signature.inputs[1].shape) and _has_elements(signature)


@lowers("conv", dtypes=NARROW_FLOATS, half=True, when=_has_fixed_weight)
def _conv(use: Use, x: Expr, weight: Expr, **geometry: Any) -> Expr:
    return _convolve(x, weight, use.shapes[1][2:], **geometry)


def _convolve(
    x: Expr,
    weight: Expr,
    window: Shape,
    *bias: Expr,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> Expr:
    geometry = {"strides": stride, "pads": [*padding, *padding], "dilations": dilation}
    return x.op("Conv", weight, *bias, kernel_shape=window, group=groups, **geometry)


@matches("add", "astype")
def _conv_with_bias(step: ir.Step, uses: Counter[ir.Value]) -> Match | None:
    """`conv(x, weight) + bias`. In float16 the three are widened, and the sum is cast back."""
    dtype = step.outputs[0].dtype
    add = step if step.op.name == "add" else made_by(step.inputs[0], "add")
    if not add or dtype is not (dt.float32 if add is step else dt.float16):
        return None
    (y, bias), conv = add.inputs, made_by(add.inputs[0], "conv")
    if not conv or y.dtype is not dt.float32 or not _has_fixed_weight(conv.signature):
        return None
    if uses[y] > 1 or (add is not step and uses[add.outputs[0]] > 1) or not is_per_channel(bias, y):
        return None
    inputs = [*conv.inputs, bias]
    if dtype is dt.float16 and not all(map(_is_widened, inputs)):
        return None

    def emit(use: Use, *operands: Expr) -> Expr:
        x, weight, offsets = (
            v.cast(dtype) if v.known is None else use.builder.constant(v.known, dtype)
            for v in operands
        )
        window = conv.inputs[1].shape[2:]
        return _convolve(x, weight, window, reshape(offsets, y.shape[1:2]), **conv.params)

    return Match(inputs, Rule(emit))


def _is_widened(x: ir.Value) -> bool:
    """Whether all the elements are values of float16."""
    if constant := made_by(x, "constant"):
        array = constant.params["value"]
        with np.errstate(all="ignore"):
            return np.array_equal(array.astype(np.float16), array)
    cast = made_by(x, "astype")
    return cast is not None and cast.inputs[0].dtype is dt.float16


@lowers("conv_backward_input", dtypes=NARROW_FLOATS, half=True, when=_has_fixed_weight)
def _conv_transpose(
    use: Use,
    g: Expr,
    weight: Expr,
    *,
    shape: Shape,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> Expr:
    counts, window = (sizes[2:] for sizes in use.shapes)
    _expect_windows(use, counts)
    axes = zip(shape[2:], counts, window, stride, padding, dilation, strict=True)
    # The elements at the end of each axis that no window reached.
    left = [n + 2 * p - (count - 1) * s - (k - 1) * d - 1 for n, count, k, s, p, d in axes]
    attrs = {"kernel_shape": window, "strides": stride, "dilations": dilation, "group": groups}
    if are_fixed(*left):
        pads = [*padding, *padding]
        return g.op("ConvTranspose", weight, pads=pads, output_padding=left, **attrs)
    whole = g.op("ConvTranspose", weight, output_padding=[s - 1 for s in stride], **attrs)
    ends = vector(use.builder, [p + n for p, n in zip(padding, shape[2:], strict=True)])
    return whole.op("Slice", list(padding), ends, list(range(2, len(shape))))


# Pooling


def _has_fixed_windows(signature: Signature) -> bool:
    params, channels = signature.params, signature.inputs[0].shape[1]
    return are_fixed(channels, *params["before"], *params["after"]) and _has_elements(signature)


def _pooling(
    use: Use, x: Expr, *, window: Ints, stride: Ints, before: Ints, after: Ints
) -> tuple[Expr, dict[str, Any]]:
    """The input and the attributes. onnxruntime would make `pads` of a Pad, whose zeros count."""
    _expect_windows(use, use.result_shape[2:])
    attrs = {"kernel_shape": window, "strides": stride, "pads": [*before, *after]}
    return apart(x, use.shapes[0], "Pad"), attrs


def _has_small_windows(signature: Signature) -> bool:
    is_small = math.prod(signature.params["window"]) <= LONGEST_PLAIN_SUM
    return is_small and _has_fixed_windows(signature)


@lowers("avg_pool", dtypes=NARROW_FLOATS, half=True, when=_has_small_windows)
def _avg_pool(use: Use, x: Expr, **geometry: Any) -> Expr:
    x, attrs = _pooling(use, x, **geometry)
    return x.op("AveragePool", **attrs)


@lowers("max_pool", dtypes=NARROW_FLOATS, exact=True, half=True, when=_has_fixed_windows)
def _max_pool(use: Use, x: Expr, **geometry: Any) -> list[Expr | None]:
    """MaxPool passes over NaN, and gives the least finite number for a window of -inf."""
    builder, bounds = use.builder, x.range
    source, attrs = _pooling(use, x, **geometry)
    if use.wanted[1]:
        peaks, places = builder.node("MaxPool", [source], [x.dtype, dt.int64], **attrs)
        results = [peaks, places.op("Mod", size(builder, math.prod(use.shapes[0][2:])))]
    else:
        results = [source.op("MaxPool", **attrs)]
    if bounds.nan and bounds.low >= 0 and not use.wanted[1]:
        # After a relu, a mean is NaN only for a NaN, and this makes 0 of any other. Unlike an If,
        # these nodes keep the layout that onnxruntime gives to convolutions.
        nans = source.op("AveragePool", **attrs).op("HardSigmoid", alpha=-1.0, beta=0.0)
        results = [results[0] + nans]
    elif bounds.nan or bounds.low < -_NEAR_OVERFLOW:
        holds = widened(x).op("ReduceL1", keepdims=0) < _NEAR_OVERFLOW
        results = guarded(use, holds, results, x)
    return [*results, None][:2]
