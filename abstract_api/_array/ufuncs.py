"""What NumPy's ufuncs do with a tensor. Its operators call them: `array + x`, and `array += x`."""

from __future__ import annotations

from typing import Any

import numpy as np

from abstract_api._array.tensor import Tensor
from abstract_api.errors import ArgumentError

_COMPARISONS: dict[np.ufunc, str] = {
    np.equal: "__eq__",
    np.not_equal: "__ne__",
    np.less: "__gt__",
    np.less_equal: "__ge__",
    np.greater: "__lt__",
    np.greater_equal: "__le__",
}
_REFLECTED: dict[np.ufunc, str] = {
    **_COMPARISONS,
    np.add: "__radd__",
    np.subtract: "__rsub__",
    np.multiply: "__rmul__",
    np.true_divide: "__rtruediv__",
    np.floor_divide: "__rfloordiv__",
    np.remainder: "__rmod__",
    np.power: "__rpow__",
    np.matmul: "__rmatmul__",
    np.bitwise_and: "__rand__",
    np.bitwise_or: "__ror__",
    np.bitwise_xor: "__rxor__",
    np.left_shift: "__rlshift__",
    np.right_shift: "__rrshift__",
}


def apply(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """An operator with NumPy's value on the left gives a tensor. All else is computed by NumPy."""
    is_operator = method == "__call__" and not options and ufunc in _REFLECTED
    if is_operator and isinstance(left := inputs[0], np.ndarray | np.generic):
        if ufunc in _COMPARISONS and isinstance(left, np.ndarray) and not left.ndim:
            left = left[()]  # NumPy has made an array of a scalar, which would then promote.
        return getattr(inputs[1], _REFLECTED[ufunc])(left)
    written = inputs[:1] if method == "at" else options.get("out", ())
    if any(isinstance(x, Tensor) for x in written):
        raise ArgumentError(
            f"np.{ufunc.__name__} cannot write to a tensor. Assign its result, as in x[...] = y."
        )
    options = {name: _exported(value) for name, value in options.items()}
    return getattr(ufunc, method)(*map(_exported, inputs), **options)


def _exported(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_exported, value))
    return np.asarray(value) if isinstance(value, Tensor) else value
