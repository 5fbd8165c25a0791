"""The normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import sizes_agree
from abstract_api._array.define.op import tensor_of
from abstract_api._array.nn.normalization import batch_norm, conditioned, layer_norm, rms_norm
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.default_float import as_floating
from abstract_api._core.dims import smaller
from abstract_api._core.dtypes import DType
from abstract_api._core.promotion import promote
from abstract_api._core.shapes import element_count
from abstract_api.errors import ArgumentError, ShapeError
from abstract_api.nn._arguments import checked_fraction, checked_size, parameter_dtype
from abstract_api.nn._modules.module import Module


def _shape(name: str, size: int | Sequence[int]) -> tuple[int, ...]:
    sizes = size if isinstance(size, tuple | list) else [size]
    return tuple(checked_size(name, "size", n) for n in sizes)


class LayerNorm(Module):
    """`nn.layer_norm` over the last axes, whose shape is `size`, with a weight and a bias."""

    weight: Tensor
    bias: Tensor | None
    eps: float

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        eps: float = 1e-5,
        bias: bool = True,
        dtype: DType | None = None,
    ) -> None:
        self.weight = xp.ones(_shape("LayerNorm", size), dtype=parameter_dtype("LayerNorm", dtype))
        self.bias = xp.zeros_like(self.weight) if bias else None
        self.eps = eps

    def __call__(self, x: Operand) -> Tensor:
        """`x` with a mean of 0 and a variance of 1, then scaled and shifted."""
        return layer_norm(x, self.weight, self.bias, eps=self.eps, ndim=self.weight.ndim)


class RMSNorm(Module):
    """`nn.rms_norm` over the last axes, whose shape is `size`, with a weight."""

    weight: Tensor
    eps: float

    def __init__(
        self, size: int | Sequence[int], *, eps: float = 1e-6, dtype: DType | None = None
    ) -> None:
        self.weight = xp.ones(_shape("RMSNorm", size), dtype=parameter_dtype("RMSNorm", dtype))
        self.eps = eps

    def __call__(self, x: Operand) -> Tensor:
        """`x` with a mean square of 1, then scaled."""
        return rms_norm(x, self.weight, eps=self.eps, ndim=self.weight.ndim)


class BatchNormState(NamedTuple):
    """The running statistics of a `BatchNorm`, for each channel."""

    running_mean: Tensor
    running_var: Tensor


class BatchNorm(Module):
    """Normalises each channel of (batch, channels, ...). Its running statistics are passed in.

    At each training step, they move by `momentum` towards the batch's mean and unbiased variance.
    """

    weight: Tensor
    bias: Tensor
    eps: float
    momentum: float

    def __init__(
        self, channels: int, *, eps: float = 1e-5, momentum: float = 0.1, dtype: DType | None = None
    ) -> None:
        channels = checked_size("BatchNorm", "channels", channels)
        self.weight = xp.ones(channels, dtype=parameter_dtype("BatchNorm", dtype))
        self.bias = xp.zeros_like(self.weight)
        self.eps = eps
        self.momentum = checked_fraction("BatchNorm", "momentum", momentum)

    def initial_state(self) -> BatchNormState:
        """Means of 0 and variances of 1, in at least float32."""
        shape, dtype = self.weight.shape, promote(self.weight.dtype, dt.float32)
        device = self.weight.device if isinstance(self.weight, Tensor) else None
        zeros = xp.zeros(shape, dtype=dtype, device=device)
        return BatchNormState(zeros, xp.ones_like(zeros))

    def __call__(
        self, x: Operand, state: BatchNormState, *, training: bool
    ) -> tuple[Tensor, BatchNormState]:
        """The result, by the batch if `training` and else by `state`, and the next state."""
        x = tensor_of(x, self.weight)
        if not isinstance(state, tuple) or len(state) != 2:
            raise ArgumentError(
                f"BatchNorm: the state is a BatchNormState, not {state!r:.80}. Start with "
                "layer.initial_state()."
            )
        mean, var = (tensor_of(statistic, x) for statistic in state)
        channels = self.weight.shape
        if not all(sizes_agree(x, s, channels) for s in (x.shape[1:2], mean.shape, var.shape)):
            raise ShapeError(
                f"BatchNorm: takes an input of shape (batch, {channels[0]}, ...) and statistics of "
                f"{channels}, not a {x.spec} with {mean.shape} and {var.shape}"
            )
        if training:
            after = self._updated(x, mean, var)
            return batch_norm(x, self.weight, self.bias, eps=self.eps), after
        along = (..., *[None] * (x.ndim - 2))
        scale = self.weight / xp.sqrt(widened(var) + self.eps)
        y = (x - widened(mean)[along]) * scale[along] + self.bias[along]
        dtype = as_floating(xp.result_type(x, self.weight, self.bias))
        return xp.astype(y, dtype, copy=False), BatchNormState(mean, var)

    def _updated(self, x: Tensor, mean: Tensor, var: Tensor) -> BatchNormState:
        if not sizes_agree(x, [smaller(element_count((x.shape[0], *x.shape[2:])), 2)], [2]):
            raise ShapeError(
                f"BatchNorm: training needs two values or more for each channel, which a "
                f"{x.spec} lacks. Use a larger batch, or training=False."
            )
        x = xp.astype(xp.stop_gradient(x), promote(x.dtype, mean.dtype, dt.float32), copy=False)
        axes = 0, *range(2, x.ndim)
        # Rescale, since the sums may overflow even where `momentum * statistic` does not.
        x, shift, scale = conditioned(x, axes, centred=True)
        shift, scale = (xp.reshape(part, mean.shape) for part in (shift, scale))
        of_mean = self.momentum * (shift + xp.mean(x, axis=axes) / scale)
        of_var = self.momentum * xp.var(x, axis=axes, correction=1) / scale / scale

        def moved(old: Tensor, share: Tensor) -> Tensor:
            return xp.astype((1 - self.momentum) * widened(old) + share, old.dtype, copy=False)

        return BatchNormState(moved(mean, of_mean), moved(var, of_var))
