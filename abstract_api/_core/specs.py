"""`TensorSpec`: a shape and a dtype."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NoReturn
from weakref import WeakValueDictionary

from abstract_api._core.dims import Dim, Size, bounds, is_symbol, per_part, ragged, substitute
from abstract_api._core.dtypes import DType, as_dtype, float32
from abstract_api._core.shapes import Shape, element_count, format_shape, unify
from abstract_api._support.locks import new_lock
from abstract_api.errors import DTypeError, ShapeError

MAX_RANK = 32
_MAX_BYTES = 2**63 - 1

_interned: WeakValueDictionary[tuple[Shape | None, DType], TensorSpec] = WeakValueDictionary()
_interning = new_lock()


class TensorSpec:
    """The shape and dtype of a tensor.

    A dimension is an int, a name shared with other dimensions, or None for any size. A shape of
    None is of unknown rank. Equal specs are one object, which makes them cheap cache keys.
    """

    __slots__ = ("__weakref__", "_is_exact", "dtype", "shape")
    _is_exact: bool
    """Whether its rank and all its sizes are known."""
    shape: Any
    dtype: DType

    def __new__(
        cls, shape: Sequence[int | str | Dim | None] | None, dtype: DType = float32
    ) -> TensorSpec:
        if shape is None:
            return spec_of(None, as_dtype(dtype))
        if not isinstance(shape, tuple | list):
            raise ShapeError(f"the shape of a spec is a tuple, or None for any rank; got {shape!r}")
        return spec_of(tuple(map(_dimension, shape)), as_dtype(dtype))

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a TensorSpec is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorSpec, (self.shape, self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}{'[...]' if self.shape is None else format_shape(self.shape)}"

    def __repr__(self) -> str:
        return f"TensorSpec({self})"


def _dimension(size: Any) -> Size | None:
    if size is None or isinstance(size, Dim):
        return size
    if isinstance(size, str):
        return Dim(size)
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise ShapeError(f"a dimension is an int, a name or None; got {size!r}")
    return operator.index(size)


def spec_of(shape: Shape | None, dtype: DType) -> TensorSpec:
    """The spec for a shape whose entries are known to be of the right types."""
    spec = _interned.get((shape, dtype))
    if spec is None:
        if shape is not None:
            _check_shape(shape, dtype)
        spec = object.__new__(TensorSpec)
        object.__setattr__(spec, "shape", shape)
        object.__setattr__(spec, "dtype", dtype)
        object.__setattr__(spec, "_is_exact", shape is not None and Dim not in map(type, shape))
        with _interning:
            spec = _interned.setdefault((shape, dtype), spec)
    return spec


def _check_shape(shape: Shape, dtype: DType) -> None:
    if len(shape) > MAX_RANK:
        raise ShapeError(f"a tensor has at most {MAX_RANK} dimensions, not {len(shape)}")
    if any(size is not None and bounds(size)[1] < 0 for size in shape):
        raise ShapeError(f"the shape {format_shape(shape)} has a negative size")
    sizes = [size for size in shape if isinstance(size, int) and size]
    if element_count(sizes) * (dtype.bits // 8) > _MAX_BYTES:
        raise ShapeError(f"{dtype}{format_shape(shape)} is too large to address")


def byte_count(spec: TensorSpec) -> int:
    """The size of the data of a tensor whose sizes are all known."""
    return int(math.prod(spec.shape)) * spec.dtype.bits // 8


def with_fresh_symbols(spec: TensorSpec) -> TensorSpec:
    """`spec` with a new symbol in place of each None."""
    if spec.shape is None:
        return spec
    return spec_of(tuple(Dim() if size is None else size for size in spec.shape), spec.dtype)


def as_packed(spec: TensorSpec) -> TensorSpec:
    """`spec` as a packed tensor has it: a size is a number or one symbol, never an expression."""
    if spec._is_exact:
        return spec
    sizes = (ragged(parts) if (parts := per_part(size)) else size for size in spec.shape)
    return spec_of(tuple(sizes), spec.dtype)


def bind_dimensions(wanted: Sequence[TensorSpec], given: Sequence[TensorSpec]) -> dict[Dim, Size]:
    """The size that each symbol in `wanted` takes from `given`. Raises where they contradict."""
    sizes: dict[Dim, Size] = {}
    pending = []
    for position, (want, have) in enumerate(zip(wanted, given, strict=True)):
        fault = f"input {position} must be {want}, but is {have}"
        if want.dtype is not have.dtype:
            raise DTypeError(fault)
        if want.shape is None:
            continue
        shape = tuple(Dim() for _ in want.shape) if have.shape is None else have.shape
        if len(want.shape) != len(shape):
            raise ShapeError(fault)
        for size, actual in zip(want.shape, shape, strict=True):
            if is_symbol(size) and size not in sizes:
                sizes[size] = actual
            elif size is not None:
                pending.append((size, actual, fault))
    for size, actual, fault in pending:
        expected = substitute(size, sizes)
        if unify(expected, actual) is None:
            raise ShapeError(
                f"{fault}, and {size} is {expected}" if isinstance(size, Dim) else fault
            )
    return sizes
