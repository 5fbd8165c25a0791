"""torch's conventions for operands: type promotion, casts, and axes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Dim
from abstract_api._core.dtypes import DType

_DEFAULTS = {bool: dt.bool, int: dt.int64, Dim: dt.int64, float: dt.float32, complex: dt.complex64}


def _kind(dtype: DType) -> int:
    return (dtype is not dt.bool) + (dtype in dt.FLOATING) + (dtype in dt.COMPLEX)


def common_dtype(*operands: Any) -> DType:
    """Tensors with axes decide. A 0-d one, and then a number, counts if it is of a higher kind."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    ranks = (
        [x.dtype for x in tensors if x.ndim],
        [x.dtype for x in tensors if not x.ndim],
        [_DEFAULTS[type(x)] for x in operands if type(x) in _DEFAULTS],
    )
    dtype, *weaker = (xp.result_type(*dtypes) for dtypes in ranks if dtypes)
    for other in weaker:
        if _kind(other) > _kind(dtype):
            dtype = xp.result_type(dtype, dt.complex64) if dtype in dt.FLOATING else other
    return dtype


def cast(x: Any, dtype: DType | None) -> Tensor:
    """A tensor or a number as a tensor of `dtype`, if there is one. Integers wrap, as in torch."""
    if not isinstance(x, Tensor):
        direct = dtype in dt.FLOATING and not isinstance(x, bool)
        x = xp.asarray(x, dtype=dtype if direct else _DEFAULTS.get(type(x)))
    if dtype is None or x.dtype is dtype:
        return x  # type: ignore[no-any-return]
    if x.dtype in dt.COMPLEX and dtype not in dt.COMPLEX:
        x = x != 0 if dtype is dt.bool else xp.real(x)
    if x.dtype in dt.FLOATING and dtype in (dt.uint8, dt.int8, dt.int16):
        x = xp.astype(x, dt.int64)
    return xp.astype(x, dtype, copy=False)


def promoted(*operands: Any, dtype: DType | None = None) -> list[Any]:
    """The operands in their common dtype. Numbers beside floating tensors stay numbers."""
    dtype = dtype or common_dtype(*operands)
    keeps = dtype in dt.FLOATING and any(isinstance(x, Tensor) for x in operands)
    return [
        x if x is None or (keeps and type(x) in (int, float)) else cast(x, dtype) for x in operands
    ]


def arithmetic(*operands: Any) -> list[Any]:
    """Like `promoted`, but a number is not rounded to 16 bits, in which it may overflow."""
    dtype = common_dtype(*operands)
    if dtype in dt.HALF and not all(getattr(x, "dtype", None) is dtype for x in operands):
        dtype = dt.float32
    return promoted(*operands, dtype=dtype)


def floating(x: Tensor) -> Tensor:
    """`x` in the floats that torch computes it in, which have at least 32 bits."""
    return widened(x) if x.dtype in dt.FLOATING else xp.astype(x, dt.float32)


def counted(x: Tensor) -> Tensor:
    """`x`, with bools as integers, for the functions of ours that refuse bools."""
    return xp.astype(x, dt.uint8) if x.dtype is dt.bool else x


def axes_of(x: Tensor, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes to reduce: all if none are named. A 0-d tensor has none, though torch names one."""
    named = [dims] if isinstance(dims, int) else dims
    return tuple(dim % x.ndim for dim in named) if named and x.ndim else tuple(range(x.ndim))


def each(values: Any, count: int) -> tuple[Any, ...]:
    """A value for each of `count` axes, where one may stand for all."""
    given = tuple(values) if isinstance(values, list | tuple) else (values,)
    return given * count if len(given) == 1 else given


def along(x: Tensor, dim: int, index: Any) -> tuple[Any, ...]:
    """The key that applies `index` to one axis of `x`."""
    return (*[slice(None)] * (dim % x.ndim), index)


def scalar_as_vector(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, for an op along an axis, which torch also applies to a 0-d tensor."""

    @functools.wraps(f)
    def function(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.ndim:
            return f(x, *args, **kwargs)
        result = f(x[None], *args, **kwargs)
        if isinstance(result, tuple):
            return tuple(xp.reshape(part, ()) for part in result)
        return xp.reshape(result, ())

    return function


def batched(x: Tensor, spatial: int, f: Callable[[Tensor], Any]) -> Any:
    """`f` of (batch, channels, *spatial), where torch lets the batch be left out."""
    if x.ndim == spatial + 2:
        return f(x)
    result = f(x[None])
    return tuple(part[0] for part in result) if isinstance(result, tuple) else result[0]
