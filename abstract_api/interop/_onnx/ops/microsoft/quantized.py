"""The ops that onnxruntime's quantiser writes. Each dequantises, computes and quantises again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from abstract_api import nn
from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api.interop._onnx.ops import activations, pooling
from abstract_api.interop._onnx.ops.quantization import (
    DequantizeLinear,
    MatMulInteger,
    QuantizeLinear,
)
from abstract_api.interop._onnx.ops.table import op_in, register

_op = op_in("com.microsoft")
register("com.microsoft.QuantizeLinear", QuantizeLinear)
register("com.microsoft.DequantizeLinear", DequantizeLinear)


def _on_codes(name: str, f: Callable[..., Tensor]) -> None:
    """Register `f` for codes, a scale and a zero point of each operand, and then the result's."""

    def function(*inputs: Any, **attributes: Any) -> Tensor:
        count = (len(inputs) - 1) // 3
        operands = [DequantizeLinear(*inputs[3 * i : 3 * i + 3]) for i in range(count)]
        scale, zero_point, *_ = *inputs[3 * count :], None
        zero_point = xp.zeros((), dtype=inputs[0].dtype) if zero_point is None else zero_point
        return QuantizeLinear(f(*operands, **attributes), scale, zero_point)

    register(f"com.microsoft.QLinear{name}", function)


def _in_either_layout(pool: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(x: Tensor, *, channels_last: int = 0, **attributes: Any) -> Tensor:
        if channels_last:
            return xp.moveaxis(pool(xp.moveaxis(x, -1, 1), **attributes), 1, -1)
        return pool(x, **attributes)

    return function


_on_codes("Add", xp.add)
_on_codes("Mul", xp.multiply)
_on_codes("Sigmoid", nn.sigmoid)
_on_codes("LeakyRelu", activations.LeakyRelu)
_on_codes("Softmax", lambda x, *, opset, axis=-1: activations.Softmax(x, axis=axis, opset=opset))
_on_codes("AveragePool", _in_either_layout(pooling.AveragePool))
_on_codes("GlobalAveragePool", _in_either_layout(pooling.GlobalAveragePool))


@_op
def QLinearConcat(scale: Tensor, zero_point: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    parts = [DequantizeLinear(*inputs[i : i + 3]) for i in range(0, len(inputs), 3)]
    return QuantizeLinear(xp.concat(parts, axis=axis), scale, zero_point)


@_op
def QGemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    bias: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero_point: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = MatMulInteger(a.T if transA else a, b.T if transB else b, a_zero_point, b_zero_point)
    y = xp.astype(y if bias is None else y + bias, dt.float32) * (alpha * a_scale * b_scale)
    return y if y_scale is None else QuantizeLinear(y, y_scale, y_zero_point)
