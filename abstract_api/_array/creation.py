"""Making tensors from nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import check_choice, checked_count, checked_int
from abstract_api._array.define.op import (
    as_tensors,
    common_dtype,
    define,
    device_of,
    tensor_of,
    tensors_of,
)
from abstract_api._array.shape.manipulation import ShapeLike
from abstract_api._array.tensor import Device, Operand, Scalar, Tensor
from abstract_api._core import dtypes as dt, promotion
from abstract_api._core.attributes import DTYPE, SCALAR, SHAPE, SIZE
from abstract_api._core.default_float import maybe_double, or_default
from abstract_api._core.dims import Dim, Size, larger, same
from abstract_api._core.dtypes import DType, as_dtype
from abstract_api._core.host import host_array
from abstract_api._core.shapes import Shape
from abstract_api._core.specs import spec_of
from abstract_api._dispatch.scope import as_device
from abstract_api.errors import ArgumentError, DTypeError, ShapeError

__all__ = [
    "arange",
    "empty",
    "empty_like",
    "eye",
    "full",
    "full_like",
    "linspace",
    "meshgrid",
    "ones",
    "ones_like",
    "zeros",
    "zeros_like",
]


def _full_dtype(shape: Shape, fill_value: Any, dtype: DType | None) -> tuple[tuple[()], DType]:
    return (), dtype or promotion.scalar_dtype(type(fill_value))


def _full_params(**attrs: Any) -> dict[str, Any]:
    dtype, value = _full_dtype(**attrs)[1], attrs["fill_value"]
    exact = value if isinstance(value, Dim) else host_array(value, dtype).item()
    return {"shape": attrs["shape"], "fill_value": exact, "dtype": dtype}


FULL = define(
    "full",
    "",
    attrs={"shape": SHAPE, "fill_value": SCALAR, "dtype": DTYPE.optional()},
    dtype=_full_dtype,
    normalize=_full_params,
    shape=lambda shape, **_: shape,
    widens=False,
)


def full(
    shape: ShapeLike,
    fill_value: Scalar | Tensor,
    *,
    dtype: DType | None = None,
    device: Device = None,
) -> Tensor:
    """A tensor of one value, whose kind gives the default dtype. A NumPy double stays one."""
    if isinstance(fill_value, Tensor | np.ndarray):
        return xp.broadcast_to(xp.asarray(fill_value, dtype=dtype, device=device, copy=True), shape)
    if dtype is None and type(fill_value) in promotion.DOUBLE_SCALARS:
        dtype = as_dtype(type(fill_value))
    elif dtype is None and maybe_double() and isinstance(fill_value, float | complex):
        dtype = promotion.promote_with_scalars((), [type(fill_value)])
    return FULL.create(as_device(device), shape=shape, fill_value=fill_value, dtype=dtype)


def zeros(shape: ShapeLike, *, dtype: DType | None = None, device: Device = None) -> Tensor:
    """A tensor of zeros, float32 by default."""
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: ShapeLike, *, dtype: DType | None = None, device: Device = None) -> Tensor:
    """A tensor of ones, float32 by default."""
    return full(shape, 1.0, dtype=dtype, device=device)


def empty(shape: ShapeLike, *, dtype: DType | None = None, device: Device = None) -> Tensor:
    """The same as `zeros`: unset memory would differ between backends."""
    return zeros(shape, dtype=dtype, device=device)


def full_like(
    x: Operand, /, fill_value: Scalar | Tensor, *, dtype: DType | None = None, device: Device = None
) -> Tensor:
    """A tensor of one value, with the shape of `x` and by default its dtype and device."""
    x = tensor_of(x)
    dtype = x.dtype if dtype is None else dtype
    return full(x.shape, fill_value, dtype=dtype, device=device or x.device)


def zeros_like(x: Operand, /, *, dtype: DType | None = None, device: Device = None) -> Tensor:
    """Zeros with the shape of `x`, and by default its dtype and device."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Operand, /, *, dtype: DType | None = None, device: Device = None) -> Tensor:
    """Ones with the shape of `x`, and by default its dtype and device."""
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(x: Operand, /, *, dtype: DType | None = None, device: Device = None) -> Tensor:
    """The same as `zeros_like`."""
    return zeros_like(x, dtype=dtype, device=device)


IOTA = define(
    "iota", "", attrs={"size": SIZE}, dtype=lambda size: ((), dt.int64), shape=lambda size: (size,)
)


def _number(bound: Any) -> Any:
    """A bound as a Python number. Going through NumPy refuses a tensor that has a gradient."""
    if not isinstance(bound, np.generic | np.ndarray | Tensor):
        return bound
    if bound.shape:
        raise ShapeError(f"a bound must be a scalar, not of shape {bound.shape}")
    return np.asarray(bound).item()


def _floating_dtype_of(bounds: Sequence[Any]) -> DType:
    """The dtype in which the bounds meet, which is no narrower than float32."""
    arrays = [as_dtype(b.dtype) for b in bounds if isinstance(b, np.ndarray | Tensor)]
    scalars = [type(b) for b in bounds if not isinstance(b, np.ndarray | Tensor)]
    floating = [dtype for dtype in arrays if dtype in dt.FLOATING]
    return promotion.promote(
        dt.float32, promotion.promote_with_scalars(floating, [*scalars, float])
    )


def arange(
    start: Scalar,
    /,
    stop: Scalar | None = None,
    step: Scalar = 1,
    *,
    dtype: DType | None = None,
    device: Device = None,
) -> Tensor:
    """`start, start + step, ...` up to but not including `stop`; `arange(n)` starts at 0."""
    given = (0, start, step) if stop is None else (start, stop, step)
    bounds: list[Any] = [_number(b) for b in given]
    natural = promotion.promote_with_scalars([dt.int64], map(type, bounds))
    if natural in dt.COMPLEX:
        raise DTypeError("arange: takes real numbers")
    natural = natural if natural is dt.int64 else _floating_dtype_of(given)
    dtype = natural if dtype is None else as_dtype(dtype)
    first, end, stride = bounds
    if stride == 0 or any(isinstance(b, float) and not math.isfinite(b) for b in bounds):
        raise ArgumentError(f"arange: needs finite bounds and a step other than 0, not {given}")

    if natural is not dt.int64:
        count = max(math.ceil((end - first) / stride), 0)
        spec_of((count,), dt.float64)  # Raises if that is too many elements.
        values = float(first) + np.arange(count) * float(stride)
        return xp.asarray(values, dtype=dtype, device=device)

    count = larger(-((first - end) // stride), 0)
    if isinstance(count, int) and isinstance(first, int) and isinstance(stride, int) and count:
        last = first + (count - 1) * stride
        host_array([first, last], dtype)  # Raises if either end is out of range.
        if max(abs(first), abs(last), abs(stride)) >= 2**63:
            return xp.asarray(range(first, end, stride), dtype=dtype, device=device)
    result = IOTA.create(as_device(device), size=count)
    if not same(count, 0):
        result = result if same(stride, 1) else result * stride
        result = result if same(first, 0) else result + first
    return xp.astype(result, dtype, copy=False)


def eye(
    n_rows: Size,
    n_cols: Size | None = None,
    /,
    *,
    k: int = 0,
    dtype: DType | None = None,
    device: Device = None,
) -> Tensor:
    """A matrix with ones on the `k`-th diagonal, float32 by default."""
    rows = IOTA.create(as_device(device), size=n_rows)
    columns = IOTA.create(rows.device, size=n_rows if n_cols is None else n_cols)
    on_diagonal = columns - rows[:, None] == checked_int("eye", "k", k)
    return xp.astype(on_diagonal, or_default(dtype))


def linspace(
    start: Operand,
    stop: Operand,
    /,
    num: int,
    *,
    dtype: DType | None = None,
    device: Device = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, along a new first axis.

    Between numbers they are computed in double precision. Ends that are tensors may be traced.
    For an integer `dtype` they are rounded down.
    """
    count = checked_count("linspace", "num", num)
    if not all(isinstance(x, int | float | complex | np.generic) for x in (start, stop, count)):
        return _between_tensors(start, stop, count, endpoint, dtype, device)
    ends = [_number(start), _number(stop)]
    natural = _floating_dtype_of([start, stop])
    first, last = host_array(ends, promotion.promote_with_scalars([dt.float64], map(type, ends)))
    with np.errstate(all="ignore"):
        # Halving the ends keeps their difference from overflowing.
        scale = 1 if np.isfinite(last - first) else 2
        values = np.linspace(first / scale, last / scale, count, endpoint=endpoint) * scale
    values[:1] = first
    if endpoint and count > 1:
        values[-1] = last
    dtype = natural if dtype is None else as_dtype(dtype)
    is_rounded = dtype in dt.INTEGRAL and natural not in dt.COMPLEX
    return xp.asarray(np.floor(values) if is_rounded else values, dtype=dtype, device=device)


def _between_tensors(
    start: Operand, stop: Operand, count: Size, endpoint: bool, dtype: DType | None, device: Device
) -> Tensor:
    given = as_tensors([start, stop], None if device is None else as_device(device))
    natural = promotion.promote(dt.float32, common_dtype([*given, 0.0]))
    dtype = natural if dtype is None else as_dtype(dtype)
    # An integer result must not be truncated from just below a whole number.
    working = promotion.promote(natural, dtype if dtype in dt.FLOATING else dt.float64)
    device = device or device_of(given)
    first, last = xp.broadcast_arrays(*(xp.asarray(x, dtype=working, device=device) for x in given))
    steps = xp.asarray(larger(count - endpoint, 1), device=device)
    i = IOTA.create(first.device, size=count)[(..., *[None] * first.ndim)]
    # Each half counts from its own end, which is then exact. Halving the ends avoids overflow.
    step = (last / 2 - first / 2) / steps
    from_first, from_last = first + step * (2 * i), last - step * (2 * (steps - i))
    values = xp.where(2 * i <= steps, from_first, from_last)
    return xp.astype(xp.floor(values) if dtype in dt.INTEGRAL else values, dtype, copy=False)


def meshgrid(*arrays: Operand, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """Coordinate grids from vectors. With "xy", the first two axes are swapped."""
    check_choice("meshgrid", "indexing", indexing, ("xy", "ij"))
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    keys = [tuple(slice(None) if i == a else None for i in sorted(axes)) for a in axes]
    lines = zip(tensors_of(arrays), keys, strict=True)
    return xp.broadcast_arrays(*(xp.reshape(x, -1)[key] for x, key in lines))
