"""Random ops. They draw from the key of the call, so a node's `seed` has no effect."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from abstract_api import random
from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Size
from abstract_api.interop._onnx.element_types import CODES, dtype_of
from abstract_api.interop._onnx.limits import check_size
from abstract_api.interop._onnx.ops.table import NewKey, Number, Tensors, op
from abstract_api.interop._onnx.values import readable


@op
def RandomNormal(
    *,
    shape: Sequence[Size],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0.0,
    new_key: NewKey,
) -> Tensor:
    check_size(shape)
    return random.normal(new_key(), tuple(shape), dtype_of(dtype)) * scale + mean


@op
def RandomUniform(
    *,
    shape: Sequence[Size],
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float = 0.0,
    new_key: NewKey,
) -> Tensor:
    check_size(shape)
    return random.uniform(new_key(), tuple(shape), dtype_of(dtype), low, high)


@op
def RandomNormalLike(x: Tensor, *, dtype: int = 0, new_key: NewKey, **spread: Any) -> Tensor:
    return RandomNormal(
        shape=x.shape, dtype=dtype or CODES[x.dtype.name], new_key=new_key, **spread
    )


@op
def RandomUniformLike(x: Tensor, *, dtype: int = 0, new_key: NewKey, **spread: Any) -> Tensor:
    return RandomUniform(
        shape=x.shape, dtype=dtype or CODES[x.dtype.name], new_key=new_key, **spread
    )


@op
def Bernoulli(p: Tensor, *, dtype: int = 0, seed: float = 0.0, new_key: NewKey) -> Tensor:
    return xp.astype(random.bernoulli(new_key(), p), dtype_of(dtype) if dtype else p.dtype)


@op
def Multinomial(
    logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float = 0.0, new_key: NewKey
) -> Tensor:
    check_size([sample_size, *logits.shape])
    draws = random.categorical(new_key(), logits, shape=(sample_size, logits.shape[0]))
    return xp.astype(draws.T, dtype_of(dtype))


@op
def Dropout(
    x: Tensor,
    ratio: Number = None,
    training_mode: Number = None,
    *,
    seed: int = 0,
    opset: int,
    output_count: int,
    new_key: NewKey,
) -> Tensors:
    rate = 0.5 if ratio is None else ratio
    if isinstance(training_mode, Tensor):
        rate = xp.where(training_mode, rate, 0)
    elif not training_mode:
        rate = 0
    if (readable(rate) if isinstance(rate, Tensor) else rate) == 0:
        if output_count == 1:
            return (x,)
        return x, xp.ones_like(x, dtype=dt.bool if opset >= 10 else x.dtype)
    kept = random.uniform(new_key(), x.shape, dt.float32) >= rate
    return xp.astype(xp.where(kept, x / (1 - rate), 0), x.dtype, copy=False), kept
