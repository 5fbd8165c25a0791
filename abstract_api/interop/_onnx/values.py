"""What flows through a graph: tensors, and the values that are known without running anything.

A known value is a NumPy array or, if it holds symbolic sizes, a `Symbolic`. A sequence is a list,
and an optional without an element is None.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core.dims import Dim, Size
from abstract_api._core.dtypes import DType, as_dtype
from abstract_api._core.host import HostArray
from abstract_api.errors import TracingError

Value: TypeAlias = Any
MAX_FOLDED = 1024
"""The most elements that are computed on the host. More than these are data, and not a shape."""


@dataclass(frozen=True, eq=False)
class Ratio:
    """A symbolic size as a float, which may have been scaled."""

    numerator: Size
    denominator: int


@dataclass(frozen=True, eq=False)
class Symbolic:
    """A small tensor, some of whose elements depend on symbolic sizes."""

    items: HostArray
    """Python numbers, and `Dim`s or, for a float dtype, `Ratio`s. A bool is 0 or 1."""
    dtype: DType

    @property
    def shape(self) -> tuple[int, ...]:
        return self.items.shape

    @property
    def size(self) -> int:
        return self.items.size


def known(items: list[Any], shape: tuple[int, ...], dtype: DType) -> HostArray | Symbolic:
    """The known value with these elements, in row-major order."""
    if not any(isinstance(item, Dim | Ratio) for item in items):
        return np.array(items, dtype.numpy).reshape(shape)
    return Symbolic(np.fromiter(items, object, len(items)).reshape(shape), dtype)


def is_known(value: Value) -> bool:
    return isinstance(value, np.ndarray | Symbolic)


def dtype_of_value(value: Value) -> DType:
    return as_dtype(value.dtype)


def as_tensor(value: Value) -> Any:
    """`value` with tensors in place of what is known."""
    if isinstance(value, np.ndarray):
        return xp.asarray(value)
    if isinstance(value, list):
        return [as_tensor(item) for item in value]
    if not isinstance(value, Symbolic):
        return value

    def element(item: Any) -> Tensor:
        if isinstance(item, Ratio):
            return xp.astype(xp.asarray(item.numerator), value.dtype) / item.denominator
        return xp.astype(item if not isinstance(item, Dim) else xp.asarray(item), value.dtype)

    return xp.reshape(xp.stack([element(item) for item in value.items.flat]), value.shape)


def elements(value: Value) -> list[Any]:
    """The elements as a flat list of Python numbers and sizes. A traced tensor has none to give."""
    if isinstance(value, Tensor):
        return xp.reshape(value, (-1,)).tolist()  # type: ignore[no-any-return]
    array = value.items if isinstance(value, Symbolic) else value
    return array.reshape(-1).tolist()


def readable(value: Value) -> Any:
    """The one element of `value`, or None if that is traced or differs from lane to lane."""
    try:
        (item,) = elements(value)
    except TracingError:
        return None
    return item
