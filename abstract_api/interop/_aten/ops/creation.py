"""New tensors, random ones among them, and casts. The export always gives a factory its dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from abstract_api import random
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import BITCAST
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Dim, Size, larger
from abstract_api._core.dtypes import DType
from abstract_api.errors import UnsupportedError
from abstract_api.interop._aten.ops.operands import cast, floating
from abstract_api.interop._aten.ops.table import NextKey, aten

aten("detach")(xp.stop_gradient)


@aten("alias clone lift_fresh_copy lift_fresh")
def alias(x: Tensor) -> Tensor:
    return x


@aten("_to_copy")
def to_copy(x: Tensor, *, dtype: DType) -> Tensor:
    return cast(x, dtype)


@aten("view.dtype")
def view_dtype(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype is dtype:
        return x
    if x.dtype.bits != dtype.bits or not {x.dtype, dtype} <= set(dt.REAL):
        raise UnsupportedError(f"cannot view {x.dtype} as {dtype}, only as a real of its own width")
    return BITCAST(x, dtype=dtype)


@aten("copy fill.Scalar fill.Tensor")
def copy(x: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    source = cast(source, x.dtype)
    if source.ndim > x.ndim:
        source = xp.reshape(source, source.shape[source.ndim - x.ndim :])
    return xp.broadcast_to(source, x.shape)


@aten("full")
def full(shape: Sequence[Size], value: Any, *, dtype: DType) -> Tensor:
    return xp.broadcast_to(cast(value, dtype), tuple(shape))


@aten("full_like")
def full_like(x: Tensor, value: Any, *, dtype: DType) -> Tensor:
    return full(x.shape, value, dtype=dtype)


@aten("scalar_tensor")
def scalar_tensor(value: Any, *, dtype: DType) -> Tensor:
    return cast(value, dtype)


@aten("empty.memory_format empty_strided empty_permuted")
def empty(shape: Sequence[Size], layout: Any = None, *, dtype: DType) -> Tensor:
    return xp.zeros(tuple(shape), dtype=dtype)


@aten("new_empty_strided")
def new_empty(x: Tensor, shape: Sequence[Size], strides: Any, *, dtype: DType) -> Tensor:
    return empty(shape, dtype=dtype)


@aten("arange.start_step")
def arange(start: Any, stop: Any, step: Any, *, dtype: DType) -> Tensor:
    if dtype is dt.int64 or all(isinstance(x, int | Dim) for x in (start, stop, step)):
        start, stop, step = (x if isinstance(x, Dim) else int(x) for x in (start, stop, step))
        count = larger(-((start - stop) // step), 0)
        steps = xp.arange(count, dtype=dt.int64)
        is_plain = isinstance(start, int) and isinstance(step, int) and (start, step) == (0, 1)
        return cast(steps if is_plain else steps * step + start, dtype)
    if any(isinstance(x, Dim) for x in (start, stop, step)):
        whole = (
            int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, stop, step)
        )
        return cast(xp.arange(*whole), dtype)
    count = math.ceil((stop - start) / step)
    if dtype in dt.INTEGRAL:
        return cast(xp.arange(count) * int(step) + int(start), dtype)
    return cast(xp.asarray([start + i * step for i in range(count)], dtype=_wide(dtype)), dtype)


@aten("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor")
def linspace(start: Any, stop: Any, count: Size, *, dtype: DType) -> Tensor:
    """For integers, torch's kernel truncates the ends first, and its decomposition does not."""
    wide = xp.result_type(dtype, dt.float32) if dtype in dt.FLOATING else dt.float64
    ends = wide if dtype in dt.FLOATING else dtype
    start, stop = (cast(cast(xp.stop_gradient(cast(x, wide)), ends), wide) for x in (start, stop))
    steps, last = xp.arange(count), cast(count - 1, None)
    step = (stop - start) / cast(xp.maximum(last, 1), wide)
    is_early = steps < xp.maximum((last + 1) // 2, 1)
    return xp.where(is_early, start + step * steps, stop - step * (last - steps))


def _wide(dtype: DType) -> DType:
    return dt.float64 if dtype is dt.float64 else dt.float32


def _real_floats(dtype: DType) -> DType:
    if dtype not in dt.REAL_FLOATING:
        raise UnsupportedError(f"the importer draws real floats only, not {dtype}")
    return dtype


@aten("rand", random=True)
def rand(shape: Sequence[Size], *, dtype: DType, next_key: NextKey) -> Tensor:
    return random.uniform(next_key(), tuple(shape), _real_floats(dtype))


@aten("randn", random=True)
def randn(shape: Sequence[Size], *, dtype: DType, next_key: NextKey) -> Tensor:
    return random.normal(next_key(), tuple(shape), _real_floats(dtype))


@aten("rand_like", random=True)
def rand_like(x: Tensor, *, dtype: DType, next_key: NextKey) -> Tensor:
    return rand(x.shape, dtype=dtype, next_key=next_key)


@aten("randn_like", random=True)
def randn_like(x: Tensor, *, dtype: DType, next_key: NextKey) -> Tensor:
    return randn(x.shape, dtype=dtype, next_key=next_key)


@aten("randint randint.low", random=True)
def randint(*arguments: Any, dtype: DType, next_key: NextKey) -> Tensor:
    *limits, shape = arguments
    low, high = limits if len(limits) == 2 else (0, *limits)
    return random.randint(next_key(), tuple(shape), low, high)


@aten("randint_like randint_like.low_dtype", random=True)
def randint_like(x: Tensor, *limits: int, dtype: DType, next_key: NextKey) -> Tensor:
    return randint(*limits, x.shape, dtype=dtype, next_key=next_key)


@aten("randperm", random=True)
def randperm(count: int, *, dtype: DType, next_key: NextKey) -> Tensor:
    return random.permutation(next_key(), xp.arange(count))


@aten("bernoulli bernoulli.p bernoulli.Tensor", random=True)
def bernoulli(x: Tensor, p: Any = None, *, next_key: NextKey) -> Tensor:
    return random.bernoulli(next_key(), x if p is None else p, x.shape)


@aten("uniform", random=True)
def uniform(x: Tensor, low: float, high: float, *, next_key: NextKey) -> Tensor:
    return random.uniform(next_key(), x.shape, _real_floats(x.dtype), low, high)


@aten("normal_functional", random=True)
def normal_like(x: Tensor, mean: float, std: float, *, next_key: NextKey) -> Tensor:
    return randn(x.shape, dtype=x.dtype, next_key=next_key) * std + mean


@aten("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor", random=True)
def normal(mean: Any, std: Any, *, next_key: NextKey) -> Any:
    like = mean + std
    # torch gives a sample no gradient.
    return xp.stop_gradient(randn(like.shape, dtype=like.dtype, next_key=next_key) * std + mean)


@aten("normal.float_float", random=True)
def normal_of_shape(mean: float, std: float, shape: Sequence[Size], **options: Any) -> Any:
    return randn(shape, **options) * std + mean


@aten("exponential", random=True)
def exponential(x: Tensor, rate: float, *, next_key: NextKey) -> Tensor:
    return random.exponential(next_key(), x.shape, x.dtype) / rate


@aten("multinomial", random=True)
def multinomial(weights: Tensor, count: int, replacement: bool, *, next_key: NextKey) -> Tensor:
    logits = xp.log(floating(xp.stop_gradient(weights)))
    if replacement:
        shape = *logits.shape[:-1], count
        return random.categorical(next_key(), logits[..., None, :], shape=shape)
    return xp.top_k(logits + random.gumbel(next_key(), logits.shape, logits.dtype), count).indices
