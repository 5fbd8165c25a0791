"""Checks for the arguments that the samplers share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import checked_count
from abstract_api._array.define.op import tensor_of
from abstract_api._array.literals import flattened
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt, shapes
from abstract_api._core.default_float import or_default
from abstract_api._core.dims import Dim, same
from abstract_api._core.dtypes import DType, DTypes
from abstract_api._core.host import SEQUENCE_TYPES
from abstract_api._core.promotion import SCALAR_TYPES
from abstract_api.errors import ArgumentError, BackendError, DTypeError, ShapeError


def checked_key(name: str, key: object) -> Tensor:
    """The key given to the function `name`."""
    wanted = f"random.{name}: a key is a uint32[2] tensor from ab.random.key(seed)"
    if not isinstance(key, Tensor | np.ndarray):
        raise ArgumentError(f"{wanted}, not {key!r:.80}")
    key = tensor_of(key)
    if key.dtype is not dt.uint32:
        raise DTypeError(f"{wanted}, not {key.spec}")
    if key.ndim != 1 or not same(key.shape[0], 2):
        advice = ". Pick one key, or map over them with ab.vmap" * (key.ndim > 1)
        raise ShapeError(f"{wanted}, not {key.spec}{advice}")
    return key


def checked_dtype(name: str, dtype: DType | None, accepted: DTypes) -> DType:
    """The dtype asked of the function `name`."""
    found = or_default(dtype)
    if found not in accepted:
        listed = ", ".join(map(str, dt.in_order(accepted)))
        raise DTypeError(f"random.{name}: `dtype` must be one of {listed}, not {found}")
    return found


def checked_shape(name: str, shape: object, **parameters: shapes.Shape) -> shapes.Shape:
    """The shape of a draw. The parameters' shapes must broadcast to it, and give it if None."""
    sizes = None
    if shape is not None or not parameters:
        listed = shape if isinstance(shape, tuple | list) else [shape]
        sizes = tuple(checked_count(f"random.{name}", "shape", size) for size in listed)
    try:
        # What symbolic sizes must satisfy is recorded again by the ops that the parameters meet.
        with shapes.collect_equalities():
            if sizes is None:
                return shapes.broadcast(*parameters.values())
            for own in parameters.values():
                shapes.check_broadcasts_to(own, sizes)
    except ShapeError:
        given = " and ".join(f"`{k}` {shapes.format_shape(own)}" for k, own in parameters.items())
        target = "together" if sizes is None else f"to the shape {shapes.format_shape(sizes)}"
        raise ShapeError(f"random.{name}: cannot broadcast {given} {target}") from None
    return sizes


def beside(key: Tensor, name: str, argument: str, value: Operand, dtype: DType | None) -> Tensor:
    """A parameter of a distribution, as a tensor on the key's device."""
    if isinstance(value, Tensor):
        if value.device is not key.device:
            raise BackendError(
                f"random.{name}: the key is on {key.device.name}, but `{argument}` is on "
                f"{value.device.name}. Move one of them with .to_device()."
            )
    elif not isinstance(value, (*SCALAR_TYPES, *SEQUENCE_TYPES)) and not hasattr(
        value, "__array__"
    ):
        raise ArgumentError(f"random.{name}: `{argument}` must be numbers, not {value!r:.80}")
    return xp.asarray(value, dtype=dtype, device=key.device)


def is_number(value: object) -> bool:
    """Whether `value` is a real number that can be read here, even under tracing."""
    return isinstance(value, int | float | np.integer | np.floating)


def parameter_within(
    key: Tensor, name: str, argument: str, value: Any, dtype: DType, limits: str
) -> Tensor:
    """A parameter as a tensor. One that is no tensor is checked here to be within `limits`."""
    parameter = beside(key, name, argument, value, dtype)
    if not any(isinstance(leaf, Tensor | Dim) for leaf in flattened(value)) and not np.all(
        _LIMITS[limits](np.asarray(value, float))
    ):
        raise ArgumentError(f"random.{name}: `{argument}` must be {limits}, not {value!r:.80}")
    return parameter


_LIMITS: dict[str, Callable[[Any], Any]] = {
    "above 0": lambda x: x > 0,
    "0 or more": lambda x: x >= 0,
    "from 0 to 1": lambda x: (x >= 0) & (x <= 1),
}


def dtype_for(dtype: DType | None, *parameters: Any) -> DType | None:
    """`dtype`, which is by default float64 if a parameter is a tensor or an array of that."""
    arrays = [x for x in parameters if isinstance(x, Tensor | np.ndarray)]
    return dt.float64 if dtype is None and any(dt.float64 == x.dtype for x in arrays) else dtype
