"""Layer, group and RMS normalisation, and batch normalisation by running statistics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import numpy as np

from abstract_api.backend import HostArray, Signature, dtypes as dt, ir
from abstract_api.backend.tracing import bounds
from abstract_graph._onnx.export.carriers import rounded, widened
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.ranges import SMALLEST_EPSILON, infer
from abstract_graph._onnx.export.rule_table import (
    NARROW_FLOATS,
    Match,
    Rule,
    Use,
    find_rule,
    lowers,
    made_by,
    matches,
)
from abstract_graph._onnx.export.rules.sums import total
from abstract_graph._onnx.export.selection import some
from abstract_graph._onnx.export.sizes import is_empty, same_shape, size

_LARGEST_PLAIN = 2.0**44
# A runtime adds the elements of a row one by one.
_LONGEST_ROW = 16384
_LONGEST_GROUP = 2**18
# BatchNormalization subtracts after it scales, so it loses the digits that a shift has.
_LARGEST_SHIFT = 64


def _has_ordinary_epsilon(signature: Signature) -> bool:
    return bool(SMALLEST_EPSILON <= signature.params["eps"] <= 1)


@lowers("layer_norm", "rms_norm", dtypes=NARROW_FLOATS, half=True, when=_has_ordinary_epsilon)
def _norm(use: Use, x: Expr, weight: Expr, *bias: Expr, eps: float) -> Expr:
    """Of the two, `layer_norm` has the bias, and subtracts the mean."""
    builder, shape = use.builder, use.shapes[0]
    last, width = [len(shape) - 1], shape[-1]
    if x.dtype is not dt.float16 and x.range.reach > _LARGEST_PLAIN:
        # Rows whose squares could overflow are scaled down. The others are divided by 1.
        excess = x.reduce("ReduceL1", last, True) * (1 / _LARGEST_PLAIN)
        x = x / excess.op("Clip", 1, 2.0**128 / _LARGEST_PLAIN)
        if bias:
            # These may be raw data far from 0, where the mean's rounding error would show.
            x = x - x.reduce("ReduceMean", last, True)

    def by_formula(mean: Callable[[Expr], Expr]) -> list[Expr]:
        y = widened(x)
        if bias:
            y = y - mean(y)
            y = y - mean(y)  # Again, or equal elements could have a variance.
        y = y / (mean(y.op("Pow", 2)) + eps).op("Sqrt") * widened(weight)
        return [(y + widened(bias[0]) if bias else y).cast(x.dtype)]

    def of_short_rows() -> list[Expr]:
        kind, first_opset = ("LayerNormalization", 17) if bias else ("RMSNormalization", 23)
        if builder.opset >= first_opset:
            return [x.op(kind, weight, *bias, epsilon=eps)]
        return by_formula(lambda y: y.reduce("ReduceMean", last, True))  # onnxruntime fuses it.

    def of_any_rows() -> list[Expr]:
        return by_formula(
            lambda y: total(y, shape, last, True) / size(builder, width).cast(y.dtype)
        )

    if isinstance(width, int):
        return (of_short_rows if 0 < width <= _LONGEST_ROW else of_any_rows)()[0]
    is_short = (size(builder, width) > 0) & (size(builder, width) <= _LONGEST_ROW)
    return builder.branch(is_short, [x.dtype], of_short_rows, of_any_rows)[0]


@matches("layer_norm")
def _norm_of_sum(step: ir.Step, uses: Counter[ir.Value]) -> Match | None:
    """A Sum, since onnxruntime would fuse an Add into a kernel that is several times slower."""
    (x, *vectors), add = step.inputs, made_by(step.inputs[0], "add")
    if not add or uses[x] > 1 or x.dtype not in NARROW_FLOATS or not find_rule(step.signature):
        return None

    def emit(use: Use, a: Expr, b: Expr, *rest: Expr) -> Expr:
        y = rounded(a.op("Sum", b), x.dtype)
        (y.range,) = infer(add, [a.range, b.range])
        return _norm(use, y, *rest, **step.params)

    return Match([*add.inputs, *vectors], Rule(emit, half=True))


@matches("layer_norm")
def _group_norm(step: ir.Step, uses: Counter[ir.Value]) -> Match | None:
    """The rows that `group_norm` makes. InstanceNormalization is quick, and adds in vectors."""
    x, weight, bias = step.inputs
    if not made_by(x, "reshape") or len(x.shape) != 3 or (weight.fill, bias.fill) != (1, 0):
        return None
    _, groups, width = x.shape
    if x.dtype is not dt.float32 or not isinstance(groups, int) or not find_rule(step.signature):
        return None
    if is_empty(x.shape) or bounds(width)[0] > _LONGEST_GROUP:
        return None

    def emit(use: Use, y: Expr, *vectors: Expr) -> Expr:
        builder, eps = use.builder, step.params["eps"]
        high, low = (y.reduce(kind, [2], False) for kind in ("ReduceMax", "ReduceMin"))
        holds = ~some((high > _LARGEST_PLAIN) | (low < -_LARGEST_PLAIN))  # No square overflows.
        if not isinstance(width, int):  # onnxruntime crashes on groups without elements.
            holds = holds & (size(builder, width) > 0) & (size(builder, width) <= _LONGEST_GROUP)

        def quickly() -> list[Expr]:
            # The rounding error of one mean would show in a flat image.
            centred = y - y.reduce("ReduceMean", [2], True)
            ones, zeros = (builder.constant(np.full(groups, n), y.dtype) for n in (1, 0))
            return [centred.op("InstanceNormalization", ones, zeros, epsilon=eps)]

        return builder.branch(
            holds, [y.dtype], quickly, lambda: [_norm(use, y, *vectors, eps=eps)]
        )[0]

    return Match(step.inputs, Rule(emit))


def is_per_channel(vector: ir.Value, x: ir.Value) -> bool:
    """Whether `vector` broadcasts against `x` with one element for each position along axis 1."""
    if len(x.shape) < 3 or not isinstance(x.shape[1], int):
        return False
    shape = x.shape[1], *[1] * (len(x.shape) - 2)
    return same_shape(vector.shape, shape) or same_shape(vector.shape, (1, *shape))


def _channel_step(x: ir.Value) -> tuple[str, ir.Value, HostArray] | None:
    """`(op, operand, constant)`, if `x` is arithmetic with one constant for each channel."""
    step = made_by(x, "add", "subtract", "multiply", "divide")
    if not step:
        return None
    commutes = step.op.name in ("add", "multiply")
    for operand, other in [step.inputs, step.inputs[::-1]][: 1 + commutes]:
        constant = made_by(other, "constant")
        if constant and is_per_channel(other, x) and same_shape(operand.shape, x.shape):
            return step.op.name, operand, constant.params["value"].astype(np.float64).ravel()
    return None


@matches("add", "subtract", "multiply", "divide")
def _batch_norm(step: ir.Step, uses: Counter[ir.Value]) -> Match | None:
    """A run of per-channel arithmetic. A runtime folds BatchNormalization into a Conv before it."""
    x, length = step.outputs[0], 0
    if x.dtype is not dt.float32 or is_empty(x.shape):
        return None
    scale, shift, largest_shift = np.ones(1), np.zeros(1), 0.0
    with np.errstate(all="ignore"):
        while (not length or uses[x] == 1) and (found := _channel_step(x)):
            (name, x, values), length = found, length + 1
            if name in ("add", "subtract"):
                shift = shift + scale * (values if name == "add" else -values)
                # Shifts that cancel still round `x`, which `(x + big) - big` does on purpose.
                largest_shift = np.maximum(largest_shift, abs(shift).max())
            else:
                scale = scale * values if name == "multiply" else scale / values
    follows_conv = bool(made_by(x, "conv", "conv_backward_input"))
    # A convolution has lost the digits already.
    fits = largest_shift <= (1e30 if follows_conv else _LARGEST_SHIFT)
    in_range = ((abs(scale) < 1e30) & ((abs(scale) > 1e-30) | (scale == 0))).all()
    if length < 3 - follows_conv or not (fits and in_range):
        return None

    def emit(use: Use, y: Expr) -> Expr:
        channels = use.result_shape[1]
        vectors = (
            use.builder.constant(np.broadcast_to(v, channels), y.dtype)
            for v in (scale, shift, 0, 1)
        )
        return y.op("BatchNormalization", *vectors, epsilon=0.0)

    return Match([x], Rule(emit))
