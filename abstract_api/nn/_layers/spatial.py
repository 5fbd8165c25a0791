"""Convolution and pooling layers. Their input is (batch, channels, *spatial)."""

from __future__ import annotations

import math
from typing import ClassVar

from abstract_api import random
from abstract_api._array.nn.convolution import conv, conv_transpose
from abstract_api._array.nn.pooling import avg_pool, max_pool
from abstract_api._array.nn.windows import Ints, Padding, per_axis, widths_of
from abstract_api._array.tensor import Operand, Tensor
from abstract_api.errors import ArgumentError
from abstract_api.nn._arguments import checked_size
from abstract_api.nn._layers.linear import default_weights
from abstract_api.nn._modules.module import Module


class _Convolution(Module):
    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, ...]
    padding: Padding
    dilation: tuple[int, ...]
    groups: int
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
        self.padding = padding

        whole, grouped = (inputs, outputs) if self._transposed else (outputs, inputs)
        shape = whole, grouped // groups, *window
        fan, (first, second) = math.prod(shape[1:]), random.split(key)
        self.weight = default_weights(first, shape, fan)
        self.bias = default_weights(second, (outputs,), fan) if bias else None

    def __call__(self, x: Operand) -> Tensor:
        """`nn.conv` with this layer's parameters."""
        return conv(
            x,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
        )


class _Transposed(_Convolution):
    output_padding: tuple[int, ...]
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


# Each names its `__init__`, or type checkers would take it to have the generated one.
class Conv1d(_Convolution):
    """Convolution over (batch, channels, length). `weight` is (out, in / groups, kernel)."""

    _rank = 1
    __init__ = _Convolution.__init__


class Conv2d(_Convolution):
    """Convolution over (batch, channels, rows, columns). `weight` is (out, in/groups, *kernel)."""

    _rank = 2
    __init__ = _Convolution.__init__


class ConvTranspose1d(_Transposed):
    """The transpose of `Conv1d`. `weight` is (in, out / groups, kernel)."""

    _rank = 1
    __init__ = _Transposed.__init__


class ConvTranspose2d(_Transposed):
    """The transpose of `Conv2d`. `weight` is (in, out / groups, *kernel)."""

    _rank = 2
    __init__ = _Transposed.__init__


class MaxPool(Module):
    """`nn.max_pool` as a layer, for any number of spatial axes."""

    window: Ints
    stride: Ints | None = None
    padding: Padding = 0

    def __call__(self, x: Operand) -> Tensor:
        """The greatest value in each window."""
        return max_pool(x, self.window, self.stride, self.padding)


class AvgPool(Module):
    """`nn.avg_pool` as a layer, for any number of spatial axes."""

    window: Ints
    stride: Ints | None = None
    padding: Padding = 0

    def __call__(self, x: Operand) -> Tensor:
        """The mean of each window, in which padding does not count."""
        return avg_pool(x, self.window, self.stride, self.padding)
