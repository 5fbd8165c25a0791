"""The kernels of reductions, order, products and FFTs."""

from __future__ import annotations

import functools
import math
from typing import Any

import mlx.core as mx

from abstract_api.backend import LONGEST_PLAIN_SUM, Kernel, Signature, dtypes as dt, product_piece
from abstract_mlx._arrays import TO_MLX
from abstract_mlx._elementwise import COMPLEX, REAL, SINGLE
from abstract_mlx._table import KERNELS, in_double, to_complex


def _sum_of_last(x: Any) -> Any:
    """MLX adds in a row, so a long sum of floats goes by blocks, or with more digits."""
    if x.dtype == mx.float32:
        return mx.sum(x.astype(mx.float64), -1)
    while x.shape[-1] > LONGEST_PLAIN_SUM and mx.issubdtype(x.dtype, mx.inexact):
        x = mx.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 64)])
        x = mx.sum(x.reshape(*x.shape[:-1], x.shape[-1] // 64, 64), -1)
    return mx.sum(x, -1)


def _position(find: Kernel, x: Any) -> Any:
    """MLX passes over NaN."""
    if not mx.issubdtype(x.dtype, mx.floating):
        return find(x, -1)
    return mx.where(mx.any(mx.isnan(x), -1), mx.argmax(mx.isnan(x), -1), find(x, -1))


_OF_LAST_AXIS: dict[str, Kernel] = {
    "sum": _sum_of_last,
    "argmax": functools.partial(_position, mx.argmax),
    "argmin": functools.partial(_position, mx.argmin),
}


@KERNELS.specialize("sum", "prod", "max", "min", "argmax", "argmin", dtypes=dt.WIDE)
def _reduce(signature: Signature, context: object) -> Kernel:
    name, axes, (result,) = signature.op.name, signature.params["axis"], signature.outputs
    shape, dtype = signature.inputs[0].shape, TO_MLX[result.dtype]
    count, kept = math.prod(shape[i] for i in axes), [i for i in range(len(shape)) if i not in axes]
    if 0 in result.shape or not count:
        return lambda x: mx.full(result.shape, name == "prod", dtype)
    if name not in _OF_LAST_AXIS or (name == "sum" and count <= LONGEST_PLAIN_SUM):
        return lambda x: getattr(mx, name)(x, axes).astype(dtype).reshape(result.shape)

    def kernel(x: Any) -> Any:
        rows = mx.transpose(x, [*kept, *axes]).reshape(-1, count)
        return _OF_LAST_AXIS[name](rows).astype(dtype).reshape(result.shape)

    return kernel


_RUNNING: dict[str, Kernel] = {
    "cumulative_sum": lambda x, axis: mx.cumsum(x, axis).astype(x.dtype),
    "cumulative_prod": lambda x, axis: mx.cumprod(x, axis).astype(x.dtype),
}
KERNELS.add(_RUNNING, dt.WIDE)
KERNELS.add({name: in_double(kernel) for name, kernel in _RUNNING.items()}, SINGLE)


@KERNELS.register("cumulative_sum", dtypes=COMPLEX)
def _running_complex_sum(z: Any, *, axis: int) -> Any:
    return to_complex(*(in_double(mx.cumsum)(part(z), axis=axis) for part in (mx.real, mx.imag)))


KERNELS.add(
    {
        "argsort": lambda x, axis: mx.argsort(x, axis).astype(mx.int64),
        "searchsorted": lambda table, x, side: mx.searchsorted(table, x, side).astype(mx.int64),
    },
    REAL,
)


@KERNELS.specialize("matmul", dtypes=dt.WIDE)
def _matmul(signature: Signature, context: object) -> Kernel:
    shape, inner = signature.outputs[0].shape, signature.inputs[0].shape[-1]
    if 0 in shape or not inner:
        return lambda a, b: mx.zeros(shape, a.dtype)
    piece = product_piece(signature)
    if signature.dtype in dt.FLOATING and not piece:
        return lambda a, b: mx.matmul(a, b)

    def by_pieces(a: Any, b: Any) -> Any:
        """MLX multiplies no integers, and its BLAS adds all the terms in a row."""
        a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
        step = piece or max(1, (1 << 22) // math.prod(shape))
        pairs = [(a[..., i : i + step], b[..., i : i + step, :]) for i in range(0, inner, step)]
        if piece:
            return (
                _sum_of_last(mx.stack([x @ y for x, y in pairs], -1)).astype(a.dtype).reshape(shape)
            )
        total: Any = sum(mx.sum(x[..., None] * y[..., None, :, :], -2) for x, y in pairs)
        return total.astype(a.dtype).reshape(shape)

    return by_pieces


@KERNELS.specialize("fft", "ifft", "rfft", "irfft", dtypes=SINGLE | COMPLEX)
def _fft(signature: Signature, context: object) -> Kernel:
    (result,), function = signature.outputs, getattr(mx.fft, signature.op.name)
    if 0 in result.shape:
        return lambda x: mx.zeros(result.shape, TO_MLX[result.dtype])
    return functools.partial(function, **signature.params)
