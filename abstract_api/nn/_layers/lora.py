"""Low-rank adaptation."""

from __future__ import annotations

from abstract_api._array import namespace as xp
from abstract_api._array.define.op import tensor_of
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.promotion import promote
from abstract_api.errors import ArgumentError
from abstract_api.nn._arguments import checked_fraction, checked_size
from abstract_api.nn._layers.dropout import dropout
from abstract_api.nn._layers.linear import Linear, default_weights
from abstract_api.nn._layers.quantized import QuantizedLinear
from abstract_api.nn._modules.freezing import freeze, unfreeze
from abstract_api.nn._modules.module import Module


class LoRA(Module):
    """A frozen `Linear` or `QuantizedLinear`, plus a trainable update of a low `rank`.

    It gives `base(x) + alpha / rank * x @ lora_A.T @ lora_B.T`, with `alpha` by default the rank.
    `lora_B` starts as zeros, so at first it equals `base`. Both are in float32 or wider.
    """

    base: Linear | QuantizedLinear
    lora_A: Tensor
    lora_B: Tensor
    scale: float
    dropout: float

    def __init__(
        self,
        base: Linear | QuantizedLinear,
        rank: int,
        *,
        alpha: float | None = None,
        dropout: float = 0.0,
        key: Tensor,
    ) -> None:
        if not isinstance(base, Linear | QuantizedLinear):
            raise ArgumentError(
                f"LoRA: adapts a Linear or a QuantizedLinear, not a {type(base).__name__}"
            )
        rank = checked_size("LoRA", "rank", rank)
        outputs, inputs = base.weight.shape if isinstance(base, Linear) else base.shape
        dtype = promote((base.weight if isinstance(base, Linear) else base.scale).dtype, dt.float32)
        self.base = freeze(base)
        self.lora_A = default_weights(
            xp.to_device(key, base.weight.device), (rank, inputs), inputs, dtype
        )
        self.lora_B = xp.zeros((outputs, rank), dtype=dtype)
        self.scale = 1.0 if alpha is None else float(alpha) / rank
        self.dropout = checked_fraction("LoRA", "dropout", dropout)

    def __call__(self, x: Operand, key: Tensor | None = None) -> Tensor:
        """From (..., in_features) to (..., out_features). With a `key`, the update drops inputs."""
        x = tensor_of(x, self.lora_A)
        y = self.base(x)
        update = (dropout(x, self.dropout, key) @ self.lora_A.mT * self.scale) @ self.lora_B.mT
        return xp.astype(y + update, y.dtype, copy=False)

    def merge(self) -> Linear:
        """A plain, trainable `Linear` that has the update added to its weight."""
        base = self.base if isinstance(self.base, Linear) else self.base.dequantize()
        weight = base.weight + self.scale * (self.lora_B @ self.lora_A)
        return unfreeze(base.replace(weight=xp.astype(weight, base.weight.dtype, copy=False)))
