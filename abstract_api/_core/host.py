"""Turning Python and NumPy data into host arrays, by the library's rules and not by NumPy's."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from abstract_api._core import dtypes as dt
from abstract_api._core.default_float import default_float
from abstract_api._core.dtypes import DType, as_dtype
from abstract_api._core.promotion import promote_with_scalars
from abstract_api._core.specs import MAX_RANK
from abstract_api.errors import DTypeError, Error, RangeError, ShapeError

HostArray = NDArray[Any]
SEQUENCE_TYPES = (list, tuple, range)
_PYTHON_NUMBERS = (bool, int, float, complex)


def is_array(value: object) -> bool:
    """Whether `value` is a tensor or another library's array, and not a NumPy scalar or a class."""
    return hasattr(value, "__array__") and not isinstance(value, np.generic | type)


def check_castable(source: DType, target: DType) -> None:
    """Raise if the cast would silently drop an imaginary part."""
    if source in dt.COMPLEX and target in dt.REAL:
        raise DTypeError(f"casting {source} to {target} would drop the imaginary part")


def cast_array(array: HostArray, dtype: DType) -> HostArray:
    """`array` as `dtype`. Floats truncate and saturate on their way to integers; NaN becomes 0."""
    source = as_dtype(array.dtype)
    check_castable(source, dtype)
    with np.errstate(all="ignore"):
        # 16-bit floats are reached and left by way of float32, as accelerators do it.
        if source is not dtype and (source in dt.HALF or dtype in dt.HALF):
            array = array.astype(np.float32, copy=False)
        if source not in dt.REAL_FLOATING or dtype not in dt.INTEGRAL:
            return array.astype(dtype.numpy, copy=False)
        low, high = dt.integer_range(dtype)
        above, below = array >= float(high + 1), array <= float(low)
        result = np.where(above | below | np.isnan(array), 0, array).astype(dtype.numpy)
        result[above], result[below] = high, low
        return result


def leaf_types(data: object, depth: int = 0) -> set[Any]:
    """The types of the leaves of nested sequences, with a dtype standing for each NumPy value."""
    if not isinstance(data, SEQUENCE_TYPES):
        _refuse_masked(data)
        return {data.dtype if isinstance(data, np.ndarray | np.generic) else type(data)}
    if depth >= MAX_RANK:
        raise ShapeError(f"a tensor has at most {MAX_RANK} dimensions; this data nests deeper")
    types = set(map(type, data))
    if types.issubset(_PYTHON_NUMBERS):
        return types
    return set().union(*(leaf_types(item, depth + 1) for item in data))


def dtype_of_leaves(types: set[Any]) -> DType:
    """The dtype of nested sequences, from what `leaf_types` gives."""
    typed = [as_dtype(leaf) for leaf in types if not isinstance(leaf, type)]
    plain = [leaf for leaf in types if isinstance(leaf, type)]
    return promote_with_scalars(typed, plain) if types else default_float()


def host_array(data: object, dtype: DType | None = None) -> HostArray:
    """`data` as a NumPy array of one of our dtypes. An array that needs no change is not copied."""
    if isinstance(data, np.generic) or not isinstance(data, SEQUENCE_TYPES + _PYTHON_NUMBERS):
        array = _foreign_array(data)
        own = as_dtype(array.dtype)
        if dtype is None or dtype is own:
            return array if array.dtype.isnative else array.astype(own.numpy)
        return cast_array(array, dtype)

    leaves = leaf_types(data)
    natural = dtype_of_leaves(leaves)
    dtype = dtype or natural
    # Python numbers are read at full precision, and so rounded only by the cast.
    if natural in dt.COMPLEX:
        exact = dt.complex128
    elif natural in dt.FLOATING or dtype not in dt.INTEGRAL:
        exact = dt.float64
    else:
        exact = dtype
    try:
        array = np.asarray(data, dtype=exact.numpy)
    except OverflowError:
        shown = f"{data}" if isinstance(data, int) and data.bit_length() < 256 else "an integer"
        raise RangeError(f"{shown} is out of range for {dtype}") from None
    except ValueError:
        raise ShapeError("the nested sequences differ in length or depth") from None
    if exact is dtype:
        return array
    result = cast_array(array, dtype)
    if dtype in dt.INTEGRAL and (np.abs(array) >= 2**53).any():
        # NumPy read the ints among floats as float64, which rounds those from 2**53.
        given = np.asarray(data, dtype=object)
        whole = np.vectorize(lambda x: isinstance(x, int) or np.asarray(x).dtype.kind in "iu")(
            given
        )
        result[whole] = host_array(list(map(int, given[whole])), dtype)
    return result


def is_masked(value: object) -> bool:
    """Whether `value` is a masked array. Naming its class would import `numpy.ma`."""
    return isinstance(value, np.ndarray) and hasattr(value, "mask")


def _refuse_masked(data: object) -> None:
    if is_masked(data):
        raise DTypeError("a masked array would lose its mask; pass array.filled(value)")


def _foreign_array(data: object) -> HostArray:
    _refuse_masked(data)
    try:
        array = np.asarray(data)
    except Error:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise DTypeError(f"cannot make a tensor from a {type(data).__name__}: {error}") from error
    if array.dtype.kind in "OSU" and not isinstance(data, np.ndarray):
        raise DTypeError(f"cannot make a tensor from a {type(data).__name__}")
    return array


def read_only(array: HostArray) -> HostArray:
    """A view of `array` that cannot be written."""
    view = array.view()
    view.flags.writeable = False
    return view
