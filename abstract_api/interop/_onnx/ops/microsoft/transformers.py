"""The ops that onnxruntime writes most often into transformers."""

from __future__ import annotations

from abstract_api import nn
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api.errors import UnsupportedError
from abstract_api.interop._onnx.ops import activations, quantization
from abstract_api.interop._onnx.ops.normalization import RMSNormalization
from abstract_api.interop._onnx.ops.table import Tensors, op, op_in

_op = op_in("com.microsoft")


@_op
def Gelu(x: Tensor) -> Tensor:
    return nn.gelu(x)


@_op
def BiasGelu(x: Tensor, bias: Tensor) -> Tensor:
    return nn.gelu(x + bias)


@_op
def FastGelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return nn.gelu(x if bias is None else x + bias, approximate=True)


@_op
def QuickGelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.Swish(x, alpha=alpha)


@_op
def FusedMatMul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, transposes: int, moves_batch: int) -> Tensor:
        x = xp.moveaxis(x, 0, -2) if moves_batch else x
        return x.mT if transposes and x.ndim > 1 else x

    return arranged(a, transA, transBatchA) @ arranged(b, transB, transBatchB) * alpha


def _with_statistics(y: Tensor, total: Tensor, epsilon: float, centred: bool) -> Tensors:
    wide = widened(total)
    mean = xp.mean(wide, axis=-1, keepdims=True)
    spread = xp.mean(xp.square(wide - mean if centred else wide), axis=-1, keepdims=True)
    return y, mean, xp.rsqrt(spread + epsilon), total


@_op
def SkipLayerNormalization(
    x: Tensor,
    skip: Tensor,
    weight: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    output_count: int,
) -> Tensors:
    total = x + skip if bias is None else x + skip + bias
    y = nn.layer_norm(total, weight, shift, eps=epsilon)
    return (y,) if output_count == 1 else _with_statistics(y, total, epsilon, centred=True)


@_op
def SkipSimplifiedLayerNormalization(
    x: Tensor,
    skip: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    output_count: int,
) -> Tensors:
    total = x + skip if bias is None else x + skip + bias
    y = nn.rms_norm(total, weight, eps=epsilon)
    return (y,) if output_count == 1 else _with_statistics(y, total, epsilon, centred=False)


@_op
def MatMulIntegerToFloat(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = quantization.MatMulInteger(a, b, a_zero_point, b_zero_point) * (widened(a_scale) * b_scale)
    return xp.astype(y if bias is None else y + bias, a_scale.dtype, copy=False)


@_op
def DynamicQuantizeMatMul(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    a, a_scale, a_zero_point = quantization.DynamicQuantizeLinear(a)
    return MatMulIntegerToFloat(a, b, a_scale, b_scale, a_zero_point, b_zero_point, bias)


@_op
def MatMulNBits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    group_indices: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    if group_indices is not None or bits not in (2, 4, 8):
        raise UnsupportedError("MatMulNBits is imported for 2, 4 and 8 bits, without g_idx")

    def unpacked(x: Tensor) -> Tensor:
        fields = x[..., None] >> xp.arange(0, 8, bits, dtype=dt.uint8) & 2**bits - 1
        return xp.astype(xp.reshape(fields, (N, -1)), a.dtype)

    blocks, zeros = -(-K // block_size), 2 ** (bits - 1)
    codes = xp.reshape(unpacked(b), (N, blocks, block_size))
    if zero_points is None:
        codes = codes - zeros
    else:
        points = unpacked(zero_points) if zero_points.dtype is dt.uint8 else zero_points
        codes = codes - xp.reshape(points, (N, -1))[:, :blocks, None]
    y = a @ xp.flatten(codes * xp.reshape(scales, (N, blocks, 1)), 1)[:, :K].T
    return y if bias is None else y + bias


@op
def SimplifiedLayerNormalization(
    x: Tensor, weight: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """onnxruntime puts this one in the standard domain."""
    return RMSNormalization(x, weight, axis=axis, epsilon=epsilon)
