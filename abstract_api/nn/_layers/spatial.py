"""Convolution and pooling layers. Their input is (batch, channels, *spatial)."""

from __future__ import annotations

import math
from dataclasses import field
from typing import ClassVar, Literal

from abstract_api import random
from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import check_choice
from abstract_api._array.define.op import tensor_of
from abstract_api._array.nn.convolution import conv, conv_transpose
from abstract_api._array.nn.pooling import avg_pool, max_pool
from abstract_api._array.nn.windows import (
    Ints,
    Padding,
    padding_to_cover,
    per_axis,
    spans_of,
    widths_of,
)
from abstract_api._array.shape.rearranging import PADDING_MODES
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core.dtypes import DType
from abstract_api.errors import ArgumentError, ShapeError
from abstract_api.nn._arguments import checked_size, parameter_dtype
from abstract_api.nn._functions.adaptive_pooling import Sizes, adaptive_avg_pool, adaptive_max_pool
from abstract_api.nn._layers.linear import default_weights
from abstract_api.nn._modules.module import Module


class _Convolution(Module):
    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, ...]
    padding: Padding
    dilation: tuple[int, ...]
    groups: int
    padding_mode: str = "zeros"
    _rank: ClassVar[int]
    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        *,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        dtype: DType | None = None,
        key: Tensor,
    ) -> None:
        name = type(self).__name__
        inputs = checked_size(name, "in_channels", in_channels)
        outputs = checked_size(name, "out_channels", out_channels)
        self.groups = checked_size(name, "groups", groups)
        if inputs % groups or outputs % groups:
            raise ArgumentError(
                f"{name}: {groups} groups must divide both the {inputs} input channels and the "
                f"{outputs} output channels"
            )
        window = per_axis(name, "kernel_size", kernel_size, self._rank)
        self.stride = per_axis(name, "stride", stride, self._rank)
        self.dilation = per_axis(name, "dilation", dilation, self._rank)
        widths_of(name, padding, [0] * self._rank)
        check_choice(name, "padding_mode", padding_mode, PADDING_MODES)
        self.padding, self.padding_mode = padding, padding_mode

        whole, grouped = (inputs, outputs) if self._transposed else (outputs, inputs)
        shape = whole, grouped // groups, *window
        fan, (first, second) = math.prod(shape[1:]), random.split(key)
        self.weight = default_weights(first, shape, fan, dtype := parameter_dtype(name, dtype))
        self.bias = default_weights(second, (outputs,), fan, dtype) if bias else None

    def __call__(self, x: Operand) -> Tensor:
        """`nn.conv` with this layer's parameters."""
        is_plain = self.padding_mode == "zeros"
        return conv(
            x if is_plain else self._padded(tensor_of(x, self.weight)),
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding if is_plain else 0,
            dilation=self.dilation,
            groups=self.groups,
        )

    def _padded(self, x: Tensor) -> Tensor:
        name = type(self).__name__
        if x.ndim != self.weight.ndim:
            raise ShapeError(f"{name}: takes an input of {self.weight.ndim} axes, not a {x.spec}")
        spans = spans_of(self.weight.shape[2:], self.dilation)
        widths = widths_of(name, self.padding, padding_to_cover(x.shape[2:], spans, self.stride))
        return xp.pad(x, [(0, 0), (0, 0), *widths], PADDING_MODES[self.padding_mode])


class _Transposed(_Convolution):
    output_padding: tuple[int, ...] = ()
    _transposed: ClassVar[bool] = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        *,
        stride: Ints = 1,
        padding: Padding = 0,
        output_padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        dtype: DType | None = None,
        key: Tensor,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            bias=bias,
            dtype=dtype,
            key=key,
        )
        name = type(self).__name__
        self.output_padding = per_axis(name, "output_padding", output_padding, self._rank, 0)

    def __call__(self, x: Operand) -> Tensor:
        """`nn.conv_transpose` with this layer's parameters."""
        return conv_transpose(
            x,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding,
            output_padding=self.output_padding,
            dilation=self.dilation,
            groups=self.groups,
        )


class Conv1d(_Convolution, init=False):
    """Convolution over (batch, channels, length). `weight` is (out, in / groups, kernel)."""

    _rank = 1


class Conv2d(_Convolution, init=False):
    """Convolution over (batch, channels, rows, columns). `weight` is (out, in/groups, *kernel)."""

    _rank = 2


class Conv3d(_Convolution, init=False):
    """Convolution over (batch, channels, depth, rows, columns). `weight` is as for `Conv2d`."""

    _rank = 3


class ConvTranspose1d(_Transposed, init=False):
    """The transpose of `Conv1d`. `weight` is (in, out / groups, kernel)."""

    _rank = 1


class ConvTranspose2d(_Transposed, init=False):
    """The transpose of `Conv2d`. `weight` is (in, out / groups, *kernel)."""

    _rank = 2


class ConvTranspose3d(_Transposed, init=False):
    """The transpose of `Conv3d`. `weight` is (in, out / groups, *kernel)."""

    _rank = 3


class MaxPool(Module):
    """`nn.max_pool` as a layer, for any number of spatial axes."""

    window: Ints
    stride: Ints | None = None
    padding: Padding = 0
    dilation: Ints = 1
    ceil_mode: bool = False

    def __call__(self, x: Operand) -> Tensor:
        """The greatest value in each window."""
        return max_pool(x, self.window, self.stride, self.padding, self.dilation, self.ceil_mode)


class AvgPool(Module):
    """`nn.avg_pool` as a layer, for any number of spatial axes."""

    window: Ints
    stride: Ints | None = None
    padding: Padding = 0
    ceil_mode: bool = False
    dilation: Ints = field(default=1, kw_only=True)

    def __call__(self, x: Operand) -> Tensor:
        """The mean of each window, in which padding does not count."""
        return avg_pool(
            x, self.window, self.stride, self.padding, self.ceil_mode, dilation=self.dilation
        )


class AdaptiveAvgPool(Module):
    """`nn.adaptive_avg_pool` as a layer."""

    output_size: Sizes

    def __call__(self, x: Operand) -> Tensor:
        """The mean of each window."""
        return adaptive_avg_pool(x, self.output_size)


class AdaptiveMaxPool(Module):
    """`nn.adaptive_max_pool` as a layer."""

    output_size: Sizes

    def __call__(self, x: Operand) -> Tensor:
        """The greatest value in each window."""
        return adaptive_max_pool(x, self.output_size)
