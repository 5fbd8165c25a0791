"""`Linear` and `Embedding` with weights of 8 or 4 bits. What they compute with stays floating.

A row of weights is cut into groups, and each weight is an integer times its group's `scale`. With
8 bits that integer is signed. With 4 it is from 0 to 15, the group's `offset` is added, and a byte
holds a weight from the first half of the group, and above it one from the second half.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import sizes_agree
from abstract_api._array.define.op import floats_of, tensor_of
from abstract_api._array.index.gathering import zero_if
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import same
from abstract_api._core.dtypes import DType
from abstract_api._core.promotion import promote
from abstract_api._core.shapes import Shape
from abstract_api.errors import ArgumentError, ShapeError
from abstract_api.nn._arguments import checked_size, look_up
from abstract_api.nn._layers.linear import Embedding, Linear
from abstract_api.nn._modules.freezing import freeze, unfreeze
from abstract_api.nn._modules.module import Module, module_of
from abstract_api.nn._modules.slices import refuse_slices

_M = TypeVar("_M", bound=Module)
_GROUP_SIZE = 32


class _Table(NamedTuple):
    weight: Tensor
    scale: Tensor
    offset: Tensor | None


def _quantized(name: str, weight: Tensor, bits: int, group_size: int | None) -> _Table:
    rows, columns = weight.shape
    if bits not in (4, 8):
        raise ArgumentError(f"{name}: `bits` is 8 or 4, not {bits!r}")
    if bits == 4 and columns % 2:
        raise ArgumentError(f"{name}: 4 bits need rows of an even length, not {columns}")
    if group_size is None:
        group_size = columns if bits == 8 else math.gcd(columns, _GROUP_SIZE)
    if columns % checked_size(name, "group_size", group_size) or (bits == 4 and group_size % 2):
        raise ArgumentError(
            f"{name}: `group_size` must divide a row of {columns}, and for 4 bits be even, "
            f"unlike {group_size}"
        )
    groups = xp.reshape(
        widened(xp.stop_gradient(weight)), (rows, columns // group_size, group_size)
    )
    zero = zero_if(xp.isfinite(xp.max(abs(groups), axis=-1)), f"{name}: a weight is not finite")
    if bits == 8:
        scale = xp.max(abs(groups), axis=-1) / 127 + zero
        codes = xp.astype(xp.round(groups / xp.where(scale == 0, 1, scale)[..., None]), dt.int8)
        return _Table(xp.flatten(codes, 1), scale, None)
    offset = xp.min(groups, axis=-1)
    scale = (xp.max(groups, axis=-1) - offset) / 15 + zero
    steps = (groups - offset[..., None]) / xp.where(scale == 0, 1, scale)[..., None]
    low, high = xp.split(xp.astype(xp.round(steps), dt.uint8), 2, axis=-1)
    return _Table(xp.flatten(low | (high << 4), 1), scale, offset)


def _floats(weight: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
    """The rows that these stand for."""
    count = scale.shape[-1]
    codes = xp.reshape(weight, (*scale.shape, weight.shape[-1] // count))
    if offset is None:
        return xp.flatten(codes * scale[..., None], -2)
    shifts = xp.asarray([[0], [4]], dtype=dt.uint8, device=weight.device)
    codes = (codes[..., None, :] >> shifts) & 15
    return xp.flatten(codes * scale[..., None, None] + offset[..., None, None], -3)


class _Quantized(Module):
    weight: Tensor
    scale: Tensor
    offset: Tensor | None
    dtype: DType
    """The dtype of the weights that the integers stand for."""
    _scales = "scale", "offset"

    @property
    def bits(self) -> int:
        """8 or 4."""
        return 8 if self.offset is None else 4

    @property
    def shape(self) -> Shape:
        """The shape of the weights that the integers stand for."""
        return self.weight.shape[0], self.weight.shape[1] * 8 // self.bits

    def _weights(self) -> Tensor:
        return xp.astype(_floats(self.weight, self.scale, self.offset), self.dtype, copy=False)


class QuantizedLinear(_Quantized):
    """A frozen `Linear` with integer weights, as `nn.quantize` makes it."""

    bias: Tensor | None

    def __call__(self, x: Operand) -> Tensor:
        """From (..., in_features) to (..., out_features). Gradients reach `x`."""
        x = tensor_of(x, self.scale)
        if not sizes_agree(x, x.shape[-1:], self.shape[1:]):
            raise ShapeError(
                f"QuantizedLinear: takes an input of shape (..., {self.shape[1]}), not a {x.spec}"
            )
        wide = widened(floats_of(x)[0])
        if self.offset is None and same(self.scale.shape[1], 1):
            # Compiled code converts the integers as it reads them, and never stores the floats.
            y = (wide @ self.weight.mT) * self.scale[:, 0]
        else:
            y = wide @ _floats(self.weight, self.scale, self.offset).mT
        y = y if self.bias is None else y + self.bias
        return xp.astype(y, promote(x.dtype, self.dtype), copy=False)

    def dequantize(self) -> Linear:
        """The `Linear` that it equals."""
        return unfreeze(module_of(Linear, {"weight": self._weights(), "bias": self.bias}))


class QuantizedEmbedding(_Quantized):
    """A frozen `Embedding` with integer weights, as `nn.quantize` makes it."""

    padding_idx: int | None = None

    def __call__(self, tokens: Operand) -> Tensor:
        """The vector of each token. One that is negative, or beyond the table, raises."""

        def rows(i: Tensor) -> Tensor:
            return _floats(
                self.weight[i], self.scale[i], None if self.offset is None else self.offset[i]
            )

        found = look_up("QuantizedEmbedding", "token", tensor_of(tokens), self.shape[0], rows)
        return xp.astype(found, self.dtype, copy=False)

    def dequantize(self) -> Embedding:
        """The `Embedding` that it equals."""
        return module_of(Embedding, {"weight": self._weights(), "padding_idx": self.padding_idx})


def quantize(
    module: _M,
    /,
    bits: Literal[4, 8] = 8,
    *,
    group_size: int | None = None,
    where: Callable[[str, Module], bool] | None = None,
) -> _M:
    """`module` with each `Linear` and `Embedding`, or those `where(name, layer)`, quantised.

    Each weight is rounded to the nearest of 255 or 16 values, which span its group. A group is by
    default a row for 8 bits, and 32 neighbours in a row for 4. Tied weights stay tied.
    """
    if not isinstance(module, Module):
        raise ArgumentError(f"quantize takes a Module, not a {type(module).__name__}")
    refuse_slices("quantize", module, "Quantise the model before distributed.shard_model.")
    tables: dict[int, _Table] = {}

    def convert(name: str, layer: Module) -> Module:
        # A subclass may compute something else with its weights.
        if type(layer) not in (Linear, Embedding) or (where and not where(name, layer)):
            return layer
        assert isinstance(layer, Linear | Embedding)
        if id(layer.weight) not in tables:
            subject = f"quantize of {name or type(layer).__name__}"
            tables[id(layer.weight)] = _quantized(
                subject, tensor_of(layer.weight), bits, group_size
            )
        table, dtype = tables[id(layer.weight)], dt.as_dtype(layer.weight.dtype)
        if isinstance(layer, Linear):
            return freeze(QuantizedLinear(*table, dtype, layer.bias))
        return freeze(QuantizedEmbedding(*table, dtype, layer.padding_idx))

    return module.map_modules(convert)
