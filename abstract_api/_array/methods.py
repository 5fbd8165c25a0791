"""The methods of `Tensor` that are short for a function, with NumPy's names and arguments.

NumPy's functions of the same names call them, with `out=None`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from abstract_api._array import namespace as xp
from abstract_api._core.dtypes import DType
from abstract_api._support.torch_spellings import TorchMethods, naming_axis
from abstract_api.errors import ArgumentError, ShapeError

if TYPE_CHECKING:
    from abstract_api._array.tensor import Axes, Operand, Tensor


def _without(out: object, x: Tensor, dtype: DType | None = None) -> Tensor:
    """`x`, as `dtype` if there is one. `out` must be None."""
    if out is not None:
        raise ArgumentError("`out=` is not supported: every result is a new tensor")
    return x if dtype is None else x.astype(dtype)


def _correction(ddof: float, correction: float | None) -> float:
    if ddof and correction is not None:
        raise ArgumentError("give `ddof` or `correction`, not both")
    return ddof if correction is None else correction


class Methods(TorchMethods):
    """A base of `Tensor`."""

    __slots__ = ()

    @property
    def real(self: Any) -> Tensor:
        """The real part."""
        return xp.real(self)

    @property
    def imag(self: Any) -> Tensor:
        """The imaginary part, which is zeros for a real tensor."""
        return xp.imag(self)

    @property
    def nbytes(self: Any) -> Any:
        """The bytes that its elements take."""
        return self.size * (self.dtype.bits // 8)

    def copy(self: Any) -> Tensor:
        """The same value in memory of its own. Gradients flow through it."""
        return xp.asarray(self, copy=True)

    def transpose(self: Any, *axes: Any) -> Tensor:
        """`x` with all its axes in this order, or else reversed. To swap two, use `swapaxes`."""
        order = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes or None
        if len(axes) == 2 and (self.ndim != 2 or tuple(axes) in ((0, 1), (-2, -1))):
            # In torch this swaps them, and in NumPy (0, 1) leaves a matrix as it is.
            raise ShapeError(
                f"transpose: takes the order of all axes of a {self.spec}, as in NumPy. To swap "
                f"two as in torch, write swapaxes{axes}; for an order, pass a tuple."
            )
        return xp.permute_dims(self, range(self.ndim)[::-1] if order is None else order)

    def swapaxes(self: Any, axis1: int, axis2: int) -> Tensor:
        """See `ab.swapaxes`."""
        return xp.swapaxes(self, axis1, axis2)

    def flatten(self: Any, start_axis: int = 0, end_axis: int = -1) -> Tensor:
        """`x` with these axes and those between them merged: by default, a vector."""
        return xp.flatten(self, start_axis, end_axis)

    def squeeze(self: Any, axis: Axes = None) -> Tensor:
        """See `ab.squeeze`. Without `axis`, it removes every axis of size 1."""
        if axis is None:
            axis = [i for i, size in enumerate(self.shape) if int(size) == 1]
        return xp.squeeze(self, axis)

    def clip(
        self: Any, min: Operand | None = None, max: Operand | None = None, *, out: None = None
    ) -> Tensor:
        """See `ab.clip`."""
        return xp.clip(_without(out, self), min, max)

    def cumsum(
        self: Any, axis: int | None = None, *, dtype: DType | None = None, out: None = None
    ) -> Tensor:
        """See `ab.cumulative_sum`. Without `axis`, it flattens `x` first."""
        x = _without(out, self)
        return xp.cumulative_sum(x.flatten() if axis is None else x, axis=axis, dtype=dtype)

    def sum(
        self: Any,
        axis: Axes = None,
        *,
        dtype: DType | None = None,
        keepdims: bool = False,
        out: None = None,
    ) -> Tensor:
        """See `ab.sum`."""
        return xp.sum(_without(out, self), axis=axis, dtype=dtype, keepdims=keepdims)

    def prod(
        self: Any,
        axis: Axes = None,
        *,
        dtype: DType | None = None,
        keepdims: bool = False,
        out: None = None,
    ) -> Tensor:
        """See `ab.prod`."""
        return xp.prod(_without(out, self), axis=axis, dtype=dtype, keepdims=keepdims)

    def mean(
        self: Any,
        axis: Axes = None,
        *,
        dtype: DType | None = None,
        keepdims: bool = False,
        out: None = None,
    ) -> Tensor:
        """See `ab.mean`. A `dtype` is cast to first."""
        return xp.mean(_without(out, self, dtype), axis=axis, keepdims=keepdims)

    def var(
        self: Any,
        axis: Axes = None,
        *,
        dtype: DType | None = None,
        ddof: float = 0,
        keepdims: bool = False,
        correction: float | None = None,
        out: None = None,
    ) -> Tensor:
        """See `ab.var`. `ddof` is NumPy's name for `correction`, and torch's default is 1."""
        x = _without(out, self, dtype)
        return xp.var(x, axis=axis, correction=_correction(ddof, correction), keepdims=keepdims)

    def std(
        self: Any,
        axis: Axes = None,
        *,
        dtype: DType | None = None,
        ddof: float = 0,
        keepdims: bool = False,
        correction: float | None = None,
        out: None = None,
    ) -> Tensor:
        """See `ab.std`. `ddof` is NumPy's name for `correction`, and torch's default is 1."""
        x = _without(out, self, dtype)
        return xp.std(x, axis=axis, correction=_correction(ddof, correction), keepdims=keepdims)

    def max(self: Any, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Tensor:
        """See `ab.max`."""
        return xp.max(_without(out, self), axis=axis, keepdims=keepdims)

    def min(self: Any, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Tensor:
        """See `ab.min`."""
        return xp.min(_without(out, self), axis=axis, keepdims=keepdims)

    def any(self: Any, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Tensor:
        """See `ab.any`."""
        return xp.any(_without(out, self), axis=axis, keepdims=keepdims)

    def all(self: Any, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Tensor:
        """See `ab.all`."""
        return xp.all(_without(out, self), axis=axis, keepdims=keepdims)

    def argmax(
        self: Any, axis: int | None = None, *, keepdims: bool = False, out: None = None
    ) -> Tensor:
        """See `ab.argmax`."""
        return xp.argmax(_without(out, self), axis=axis, keepdims=keepdims)

    def argmin(
        self: Any, axis: int | None = None, *, keepdims: bool = False, out: None = None
    ) -> Tensor:
        """See `ab.argmin`."""
        return xp.argmin(_without(out, self), axis=axis, keepdims=keepdims)


for _name, _method in naming_axis(vars(Methods)).items():
    setattr(Methods, _name, _method)
