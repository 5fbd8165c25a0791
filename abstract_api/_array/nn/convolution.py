"""Convolution, with channels first. As in every deep learning library, the window is not flipped.

It is linear in each of its inputs, and so are the two ops that give its gradients.
The derivatives of all three are the other two.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import sizes_agree
from abstract_api._array.define.inference import promoting, same_shape
from abstract_api._array.define.op import Op, define, tensor_of, tensors_of
from abstract_api._array.define.rules import per_input, summed
from abstract_api._array.nn.windows import (
    Ints,
    Padding,
    counts_of,
    overlap_added,
    padded,
    padding_to_cover,
    per_axis,
    spans_of,
    spatial_rank,
    taps,
    widths_of,
)
from abstract_api._array.shape.manipulation import reshape_symbolic
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import AXES, INT, SHAPE
from abstract_api._core.default_float import as_floating
from abstract_api._core.dims import bounds, larger, same
from abstract_api._core.promotion import promote
from abstract_api._core.shapes import Shape, element_count, unify
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api.errors import ArgumentError, ShapeError

_GEOMETRY = {"stride": AXES, "padding": AXES, "dilation": AXES, "groups": INT}


def _shape(
    x: TensorSpec, w: TensorSpec, *, stride: Shape, padding: Shape, dilation: Shape, groups: int
) -> Shape:
    rank = len(x.shape) - 2
    fault = f"the input {x} and the weight {w} do not fit, in {groups} group{'s' * (groups != 1)}"
    if not 1 <= rank <= 3 or len(w.shape) != len(x.shape):
        raise ShapeError(fault)
    if (
        {len(stride), len(padding), len(dilation)} != {rank}
        or min(*stride, *dilation, groups) < 1
        or min(padding) < 0
    ):
        raise ArgumentError(f"needs positive groups, and {rank} strides, paddings and dilations")
    if None in (unify(x.shape[1], w.shape[1] * groups), unify(w.shape[0] % groups, 0)):
        raise ShapeError(fault)
    if any(same(n, 0) for n in w.shape[2:]):
        raise ShapeError(f"the window of {w} is empty")
    sizes = [n + 2 * width for n, width in zip(x.shape[2:], padding, strict=True)]
    return x.shape[0], w.shape[0], *counts_of(sizes, spans_of(w.shape[2:], dilation), stride)


def _input_shape(g: TensorSpec, w: TensorSpec, *, shape: Shape, **geometry: Any) -> Shape:
    same_shape(g, spec_of(_shape(spec_of(shape, g.dtype), w, **geometry), g.dtype))
    return shape


def _weight_shape(x: TensorSpec, g: TensorSpec, *, shape: Shape, **geometry: Any) -> Shape:
    same_shape(g, spec_of(_shape(x, spec_of(shape, g.dtype), **geometry), g.dtype))
    return shape


# Without a kernel, each is a matrix product with the windows laid out as columns.


def _columns(
    x: Tensor, window: Shape, stride: Shape, padding: Shape, dilation: Shape, groups: int
) -> Tensor:
    """Of shape (batch, groups, a group's channels times the window, windows)."""
    found = taps(padded(x, [(width, width) for width in padding]), window, stride, dilation)
    rows, count = x.shape[1] // groups * len(found), element_count(found[0].shape[2:])
    stacked = xp.stack(found, axis=2) if len(found) > 1 else found[0]
    return xp.reshape(stacked, (x.shape[0], groups, rows, count))


def _grouped(x: Tensor, axis: int, groups: int) -> Tensor:
    """`x` with one axis split into groups, and all that follow it merged."""
    split = groups, x.shape[axis] // groups, element_count(x.shape[axis + 1 :])
    return xp.reshape(x, x.shape[:axis] + split)


def _conv(x: Tensor, w: Tensor, **geometry: Any) -> Tensor:
    product = _grouped(w, 0, geometry["groups"]) @ _columns(x, w.shape[2:], **geometry)
    shape = CONV.resolve((x.spec, w.spec), CONV.bind(geometry)).outputs[0].shape
    return xp.reshape(product, shape)


def _by_weight(x: Tensor, g: Tensor, *, shape: Shape, **geometry: Any) -> Tensor:
    products = _grouped(g, 1, geometry["groups"]) @ _columns(x, shape[2:], **geometry).mT
    return xp.reshape(xp.sum(products, axis=0), shape)


def _by_input(
    g: Tensor,
    w: Tensor,
    *,
    shape: Shape,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    groups: int,
) -> Tensor:
    window, counts = w.shape[2:], g.shape[2:]
    columns = _grouped(w, 0, groups).mT @ _grouped(g, 1, groups)
    columns = xp.reshape(columns, (*shape[:2], element_count(window), *counts))
    parts = [columns[:, :, i] for i in range(element_count(window))]
    widths = [(width, width) for width in padding]
    return overlap_added(parts, shape, widths, window, stride, dilation)


def _bilinear(
    name: str,
    inputs: str,
    shape: Callable[..., Shape],
    decomposition: Callable[..., Tensor],
    *gradients: Callable[..., Tensor],
) -> Op:
    """Each of `gradients` gets the cotangent, the two inputs, and the geometry."""

    def without_shape(rule: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda g, y, a, b, shape=None, **geometry: rule(g, a, b, **geometry)

    op: Op = define(
        name,
        inputs,
        attrs=_GEOMETRY if name == "conv" else {**_GEOMETRY, "shape": SHAPE},
        dtype=promoting(dt.REAL_FLOATING),
        shape=shape,
        vjp=per_input(*map(without_shape, gradients)),
        jvp=summed(
            lambda t, y, a, b, **params: op(t, b, **params),
            lambda t, y, a, b, **params: op(a, t, **params),
        ),
        decomposition=decomposition,
        bilinear=True,
    )
    return op


CONV: Op = _bilinear(
    "conv",
    "x weight",
    _shape,
    _conv,
    lambda g, x, w, **geometry: CONV_BACKWARD_INPUT(g, w, shape=x.shape, **geometry),
    lambda g, x, w, **geometry: CONV_BACKWARD_WEIGHT(x, g, shape=w.shape, **geometry),
)
CONV_BACKWARD_INPUT: Op = _bilinear(
    "conv_backward_input",
    "g weight",
    _input_shape,
    _by_input,
    lambda h, g, w, **geometry: CONV(h, w, **geometry),
    lambda h, g, w, **geometry: CONV_BACKWARD_WEIGHT(h, g, shape=w.shape, **geometry),
)
CONV_BACKWARD_WEIGHT: Op = _bilinear(
    "conv_backward_weight",
    "x g",
    _weight_shape,
    _by_weight,
    lambda h, x, g, **geometry: CONV_BACKWARD_INPUT(g, h, shape=x.shape, **geometry),
    lambda h, x, g, **geometry: CONV(x, h, **geometry),
)


def _operands(
    name: str, x: Operand, weight: Operand, stride: Ints, dilation: Ints, groups: int
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    x, weight = tensors_of((x, weight))
    rank = spatial_rank(name, x)
    if weight.ndim != x.ndim:
        specs = f"{x.spec} and the weight {weight.spec}"
        raise ShapeError(f"{name}: the input {specs} must have the same rank")
    geometry = {
        "stride": per_axis(name, "stride", stride, rank),
        "dilation": per_axis(name, "dilation", dilation, rank),
        "groups": per_axis(name, "groups", groups, 1)[0],
        "padding": (0,) * rank,
    }
    return x, weight, geometry


def _with_bias(
    name: str, product: Callable[[Tensor, Tensor], Tensor], x: Tensor, w: Tensor, bias: Any
) -> Tensor:
    """`product(x, w)` and a bias for each channel. 16-bit floats are rounded only after that."""
    if bias is None:
        return product(x, w)
    bias = tensor_of(bias, x, w)
    y = product(widened(x), widened(w))
    if not sizes_agree(y, bias.shape, y.shape[1:2]):
        raise ShapeError(f"{name}: {y.shape[1]} channels cannot have a bias of {bias.spec}")
    y = y + bias[(..., *[None] * (y.ndim - 2))]
    dtype = promote(as_floating(promote(x.dtype, w.dtype)), bias.dtype)
    return xp.astype(y, dtype) if dtype in dt.HALF else y


def conv(
    x: Operand,
    weight: Operand,
    /,
    bias: Operand | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Slide `weight`, of shape (out, in / groups, *window), over `x`, (batch, in, *spatial).

    `padding` is an int, an int or a pair (before, after) for each axis, "valid", or "same", which
    leaves `ceil(size / stride)` positions.
    """
    x = tensor_of(x, weight, bias)
    x, weight, geometry = _operands("conv", x, weight, stride, dilation, groups)
    spans = spans_of(weight.shape[2:], geometry["dilation"])
    widths = widths_of("conv", padding, padding_to_cover(x.shape[2:], spans, geometry["stride"]))
    if all(isinstance(before, int) and same(before, after) for before, after in widths):
        geometry["padding"] = tuple(before for before, _ in widths)
    else:
        x = padded(x, widths)
    return _with_bias("conv", functools.partial(CONV, **geometry), x, weight, bias)


def conv_transpose(
    x: Operand,
    weight: Operand,
    /,
    bias: Operand | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """The transpose of `conv`, for a `weight` of shape (in, out / groups, *window).

    `padding` is cut from the result, and "same" leaves `size * stride` positions. `output_padding`
    then gives back as many at the end.
    """
    name = "conv_transpose"
    x = tensor_of(x, weight, bias)
    x, weight, geometry = _operands(name, x, weight, stride, dilation, groups)
    if not sizes_agree(x, x.shape[1:2], weight.shape[:1]):
        specs = f"{x.spec} and the weight {weight.spec}"
        raise ShapeError(f"{name}: the input {specs} differ in their channels")
    spans = spans_of(weight.shape[2:], geometry["dilation"])
    pairs = list(zip(spans, geometry["stride"], strict=True))
    sizes = [(n - 1) * step + span for n, (span, step) in zip(x.shape[2:], pairs, strict=True)]
    extra = per_axis(name, "output_padding", output_padding, len(sizes), 0)
    # "same" cuts what conv would pad, or adds zeros if the stride is longer than the window.
    widths = widths_of(name, padding, [larger(span - step, 0) for span, step in pairs])
    gaps = [larger(step - span, 0) if padding == "same" else 0 for span, step in pairs]
    grown = [(0, a + b) for a, b in zip(extra, gaps, strict=True)]

    shape = x.shape[0], weight.shape[1] * geometry["groups"], *sizes

    def product(x: Tensor, weight: Tensor) -> Tensor:
        y = padded(CONV_BACKWARD_INPUT(x, weight, shape=shape, **geometry), grown)
        kept = [n - before - after for n, (before, after) in zip(y.shape[2:], widths, strict=True)]
        if any(bounds(n)[1] < 1 for n in kept):
            raise ShapeError(f"{name}: a padding of {padding} leaves nothing of a {y.spec}")
        key = (slice(before, before + n) for n, (before, _) in zip(kept, widths, strict=True))
        return reshape_symbolic(y[(..., *key)], (*shape[:2], *kept))

    return _with_bias(name, product, x, weight, bias)
