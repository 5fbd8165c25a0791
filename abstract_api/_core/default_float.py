"""`default_dtype`: what Python floats become, in this thread.

It is settled before an op is called, by casting its operands. What an op means never depends on
it, so inference ignores it, and decompositions and derivative rules run `without_default`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import get_ident
from typing import Any, TypeVar

from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import DType
from abstract_api.errors import DTypeError

_T = TypeVar("_T")
# A thread may start with a copy of another's context variables, so this holds the thread's id.
_DOUBLE_IN: ContextVar[int | None] = ContextVar("abstract_api.double_in", default=None)
maybe_double: Callable[[], Any] = _DOUBLE_IN.get
"""None if the default is float32. Hot paths ask this first, as it is no call of Python code."""


@contextmanager
def default_dtype(dtype: DType) -> Iterator[None]:
    """Inside `with ab.default_dtype(ab.float64):`, float64 takes the place of float32.

    That is for Python floats, new tensors, random draws, the parameters of new layers, and floats
    computed from integers. Existing tensors keep their dtype. It holds for the current thread.
    """
    dtype = dt.as_dtype(dtype)
    if dtype not in dt.WIDE_REAL_FLOATING:
        raise DTypeError(
            f"default_dtype: takes float32 or float64, not {dtype}. For a 16-bit model, give its "
            "layers `dtype=`, or call its astype."
        )
    token = _DOUBLE_IN.set(get_ident() if dtype is dt.float64 else None)
    try:
        yield
    finally:
        _DOUBLE_IN.reset(token)


def default_float() -> DType:
    """float32, or inside `default_dtype` the dtype that it was given."""
    return dt.float64 if maybe_double() == get_ident() else dt.float32


def or_default(dtype: DType | None) -> DType:
    """The dtype that a `dtype=` argument for floats means."""
    return default_float() if dtype is None else dt.as_dtype(dtype)


def as_floating(dtype: DType) -> DType:
    """`dtype` if it is floating, and the default float in place of an integer or bool."""
    return dtype if dtype in dt.FLOATING else default_float()


def without_default(f: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
    """`f(*args, **kwargs)`, with float32 as the default."""
    if maybe_double() is None:
        return f(*args, **kwargs)
    with default_dtype(dt.float32):
        return f(*args, **kwargs)
