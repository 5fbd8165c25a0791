"""Normalising each sample by itself: by groups of channels, by channel, or to a unit length."""

from __future__ import annotations

from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import sizes_agree
from abstract_api._array.define.op import common_dtype, floats_of, tensor_of
from abstract_api._array.nn.normalization import layer_norm
from abstract_api._array.tensor import Axes, Operand, Tensor
from abstract_api._core.default_float import as_floating
from abstract_api._core.dtypes import DType
from abstract_api._core.shapes import element_count
from abstract_api.errors import ArgumentError, ShapeError
from abstract_api.linalg import vector_norm
from abstract_api.nn._arguments import checked_size, parameter_dtype
from abstract_api.nn._modules.module import Module


def group_norm(
    x: Operand,
    /,
    groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Each group of channels of (batch, channels, ...) with a mean of 0 and a variance of 1.

    `weight` and `bias` then scale and shift each channel.
    """
    x, groups = tensor_of(x, weight, bias), checked_size("group_norm", "groups", groups)
    if x.ndim < 2 or not sizes_agree(x, [x.shape[1] % groups], [0]):
        raise ShapeError(
            f"group_norm: {groups} groups must divide the channels, axis 1, of {x.spec}"
        )
    vectors = [None if v is None else tensor_of(v, x) for v in (weight, bias)]
    given = [v for v in vectors if v is not None]
    for v in given:
        if not sizes_agree(x, v.shape, x.shape[1:2]):
            raise ShapeError(f"group_norm: a {v.spec} does not fit the channels of {x.spec}")
    rows = xp.reshape(widened(x), (x.shape[0], groups, element_count(x.shape[1:]) // groups))
    y = xp.reshape(layer_norm(rows, eps=eps), x.shape)
    for apply, vector in zip((xp.multiply, xp.add), vectors, strict=True):
        y = y if vector is None else apply(y, vector[(..., *[None] * (x.ndim - 2))])
    return xp.astype(y, as_floating(common_dtype([x, *given])), copy=False)


def instance_norm(
    x: Operand, /, *, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> Tensor:
    """`group_norm` of (batch, channels, *spatial), with each channel a group."""
    x = tensor_of(x, weight, bias)
    if x.ndim < 3:
        raise ShapeError(f"instance_norm: takes (batch, channels, *spatial), not a {x.spec}")
    return group_norm(x, x.shape[1], weight, bias, eps=eps)


def normalize(x: Operand, /, p: float = 2, axis: Axes = 1, eps: float = 1e-12) -> Tensor:
    """`x` over its `p`-norm along `axis`, or over `eps` if that is greater.

    As in torch, the axis is by default 1 and not the last.
    """
    (x,) = floats_of(x)
    norms = vector_norm(widened(x), axis=axis, keepdims=True, ord=p)
    return xp.astype(x / xp.maximum(norms, eps), x.dtype, copy=False)


def _scale_and_shift(
    name: str, channels: int, affine: bool, dtype: DType | None
) -> tuple[Any, Any]:
    ones = xp.ones(checked_size(name, "channels", channels), dtype=parameter_dtype(name, dtype))
    return (ones, xp.zeros_like(ones)) if affine else (None, None)


class GroupNorm(Module):
    """`nn.group_norm` as a layer, which if `affine` has a weight and a bias."""

    weight: Tensor | None
    bias: Tensor | None
    groups: int
    eps: float

    def __init__(
        self,
        groups: int,
        channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        dtype: DType | None = None,
    ) -> None:
        self.weight, self.bias = _scale_and_shift("GroupNorm", channels, affine, dtype)
        self.groups, self.eps = checked_size("GroupNorm", "groups", groups), eps
        if channels % groups:
            raise ArgumentError(f"GroupNorm: {groups} groups must divide the {channels} channels")

    def __call__(self, x: Operand) -> Tensor:
        """From (batch, channels, ...) to the same."""
        return group_norm(x, self.groups, self.weight, self.bias, eps=self.eps)


class InstanceNorm(Module):
    """`nn.instance_norm` as a layer, which if `affine` has a weight and a bias."""

    weight: Tensor | None
    bias: Tensor | None
    channels: int
    eps: float

    def __init__(
        self, channels: int, *, eps: float = 1e-5, affine: bool = False, dtype: DType | None = None
    ) -> None:
        self.weight, self.bias = _scale_and_shift("InstanceNorm", channels, affine, dtype)
        self.channels, self.eps = channels, eps

    def __call__(self, x: Operand) -> Tensor:
        """From (batch, channels, *spatial) to the same."""
        x = tensor_of(x, self.weight)
        if not sizes_agree(x, x.shape[1:2], [self.channels]):
            raise ShapeError(f"InstanceNorm: takes (batch, {self.channels}, ...), not a {x.spec}")
        return instance_norm(x, weight=self.weight, bias=self.bias, eps=self.eps)
