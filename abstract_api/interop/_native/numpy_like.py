"""A tensor that passes for a NumPy array, so that a NumPy callback can be differentiated.

NumPy has no derivatives. But it hands its ufuncs and functions over to an argument that asks for
them, and this one runs ours in their place.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from abstract_api import linalg, tree
from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor

_RENAMED = {
    "absolute": "abs",
    "concatenate": "concat",
    "conjugate": "conj",
    "power": "pow",
    **{f"arc{name}": f"a{name}" for name in ["sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh"]},
}
# Those whose positional arguments mean the same here. Any other is refused, and not guessed at.
_FUNCTIONS = frozenset(["broadcast_to", "clip", "einsum", "moveaxis", "reshape", "where"])
_FUNCTIONS |= {"full_like", "ones_like", "zeros_like"}
_WITH_AXIS = frozenset(["concatenate", "max", "mean", "min", "prod", "stack", "sum"])
_LINALG = frozenset(["cholesky", "det", "inv", "solve"])


class NumPyLike(NDArrayOperatorsMixin):
    """It has no `__array__`, so `np.array([a, b])` is an array of these, which can be stacked."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.shape, self.ndim, self.size = tensor.shape, tensor.ndim, tensor.size
        self.dtype = tensor.dtype.numpy

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        function = getattr(xp, _RENAMED.get(ufunc.__name__, ufunc.__name__), None)
        if function is None or method != "__call__" or options:
            return NotImplemented
        return _call(function, *inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        if name in _WITH_AXIS and len(args) <= 2:
            kwargs = {**kwargs, **dict(zip(["axis"], args[1:], strict=False))}
            return _call(getattr(xp, _RENAMED.get(name, name)), args[0], **kwargs)
        if name == "dot" and all(0 < np.ndim(x) <= 2 for x in args):
            return _call(xp.matmul, *args, **kwargs)
        if name == "norm" and len(args) == 1 and not kwargs:
            return _call(linalg.vector_norm, *args)
        if name in ("ndim", "shape"):
            return getattr(self, name)
        if name in _FUNCTIONS or name in _LINALG:
            return _call(getattr(linalg if name in _LINALG else xp, name), *args, **kwargs)
        return NotImplemented

    def __getattr__(self, name: str) -> Any:
        if name in _WITH_AXIS or name == "dot":
            return lambda *args, **kwargs: getattr(np, name)(self, *args, **kwargs)
        raise AttributeError(f"an array that is being differentiated has no {name!r}")

    @property
    def T(self) -> Any:
        return NumPyLike(xp.permute_dims(self._tensor, tuple(reversed(range(self.ndim)))))

    def reshape(self, *shape: Any) -> Any:
        return NumPyLike(self._tensor.reshape(*shape))

    def __getitem__(self, key: Any) -> Any:
        return _call(operator.getitem, self, key)

    def __len__(self) -> int:
        return len(self._tensor)

    def __iter__(self) -> Any:
        return map(NumPyLike, self._tensor)

    def __bool__(self) -> bool:
        return bool(self._tensor)


def as_tensors(value: Any) -> Any:
    """The tree `value`, with a tensor for each `NumPyLike`, and for each NumPy array of them."""

    def tensor(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype == object:
            return xp.asarray(as_tensors(leaf.tolist()))
        return leaf._tensor if isinstance(leaf, NumPyLike) else leaf  # noqa: SLF001

    return tree.map(tensor, value)


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return NumPyLike(function(*as_tensors(args), **as_tensors(kwargs)))
