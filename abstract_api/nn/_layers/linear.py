"""`Linear` and `Embedding`."""

from __future__ import annotations

import math

from abstract_api import random
from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import checked_int
from abstract_api._array.define.op import tensor_of, tensors_of
from abstract_api._array.nn.linear import LINEAR
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import same
from abstract_api._core.dtypes import DType
from abstract_api._core.promotion import promote
from abstract_api.errors import ArgumentError
from abstract_api.nn._arguments import checked_size, look_up, parameter_dtype, with_features
from abstract_api.nn._modules.module import Module


def default_weights(key: Tensor, shape: tuple[int, ...], fan: int, dtype: DType) -> Tensor:
    """Uniform within `1 / sqrt(fan)` of zero, as most of torch's layers start."""
    bound = 1 / math.sqrt(fan)
    drawn = random.uniform(key, shape, promote(dtype, dt.float32), -bound, bound)
    return xp.astype(drawn, dtype, copy=False)


def affine(x: Tensor, weight: Tensor, bias: Tensor | None, *, padded: bool = False) -> Tensor:
    """`x @ weight.T + bias`, rounded once. If `padded`, unused rows of `x` may hold NaN."""
    if padded or (bias is not None and (x.dtype in dt.HALF or weight.dtype in dt.HALF)):
        operands = tensors_of([x, weight] if bias is None else [x, weight, bias])
        if _fit_linear_op(*operands):
            return LINEAR(*operands, padded=padded)
    y = x @ xp.matrix_transpose(weight)
    return y if bias is None else y + bias


def _fit_linear_op(x: Tensor, weight: Tensor, *bias: Tensor) -> bool:
    """Whether the `linear` op takes these: it needs real floats, and does not broadcast."""
    return (
        xp.result_type(x, weight, *bias) in dt.REAL_FLOATING
        and weight.ndim == 2
        and all(vector.ndim == 1 and same(vector.shape[0], weight.shape[0]) for vector in bias)
    )


class Linear(Module):
    """`x @ weight.T + bias`, along the last axis. `weight` is (out_features, in_features)."""

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        dtype: DType | None = None,
        key: Tensor,
    ) -> None:
        fan = checked_size("Linear", "in_features", in_features)
        size = checked_size("Linear", "out_features", out_features)
        dtype, (first, second) = parameter_dtype("Linear", dtype), random.split(key)
        self.weight = default_weights(first, (size, fan), fan, dtype)
        self.bias = default_weights(second, (size,), fan, dtype) if bias else None

    def __call__(self, x: Operand) -> Tensor:
        """From (..., in_features) to (..., out_features)."""
        return affine(with_features("Linear", x, self.weight), self.weight, self.bias)


class Embedding(Module):
    """A table of `count` vectors of `size`, which start as standard normal.

    The vector of the token `padding_idx` starts as zeros, and gets no gradient.
    """

    weight: Tensor
    padding_idx: int | None = None

    def __init__(
        self,
        count: int,
        size: int,
        *,
        padding_idx: int | None = None,
        dtype: DType | None = None,
        key: Tensor,
    ) -> None:
        shape = checked_size("Embedding", "count", count), checked_size("Embedding", "size", size)
        self.weight = random.normal(key, shape, parameter_dtype("Embedding", dtype))
        if padding_idx is not None:
            if not -count <= checked_int("Embedding", "padding_idx", padding_idx) < count:
                raise ArgumentError(
                    f"Embedding: padding_idx={padding_idx} is not among {count} tokens"
                )
            self.padding_idx = int(padding_idx) % count
            self.weight = self.weight.at[self.padding_idx].set(0)

    def __call__(self, tokens: Operand) -> Tensor:
        """The vector of each token. One that is negative, or `count` or more, raises."""
        table, tokens = tensor_of(self.weight), tensor_of(tokens)
        found = look_up("Embedding", "token", tokens, table.shape[0], table.__getitem__)
        if self.padding_idx is None:
            return found
        is_padding = xp.astype(tokens, dt.int64)[..., None] == self.padding_idx
        return xp.where(is_padding, xp.stop_gradient(found), found)
