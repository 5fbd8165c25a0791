"""Transformer blocks, with the parameters of torch's. Their input is (..., length, width)."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Literal, overload

from abstract_api import random
from abstract_api._array.define.op import tensor_of
from abstract_api._array.nn.activations import gelu, relu
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core.dtypes import DType
from abstract_api.errors import ArgumentError
from abstract_api.nn._arguments import checked_fraction
from abstract_api.nn._layers.attention import MultiHeadAttention
from abstract_api.nn._layers.dropout import dropout
from abstract_api.nn._layers.key_value_cache import KeyValueCache
from abstract_api.nn._layers.linear import Linear
from abstract_api.nn._layers.norms import LayerNorm
from abstract_api.nn._modules.module import Module


class _Block(Module):
    self_attn: MultiHeadAttention
    linear1: Linear
    linear2: Linear
    norm1: LayerNorm
    norm2: LayerNorm
    activation: Callable[[Tensor], Tensor]
    dropout: float
    norm_first: bool
    _attends_to_memory: ClassVar[bool]

    def __init__(
        self,
        width: int,
        heads: int,
        hidden: int = 2048,
        dropout: float = 0.1,
        activation: Callable[[Tensor], Tensor] | Literal["relu", "gelu"] = "relu",
        *,
        eps: float = 1e-5,
        norm_first: bool = False,
        bias: bool = True,
        dtype: DType | None = None,
        key: Tensor,
    ) -> None:
        name, keys = type(self).__name__, random.split(key, 4)
        if not callable(activation) and activation not in ("relu", "gelu"):
            raise ArgumentError(
                f'{name}: `activation` is a function, "relu" or "gelu", not {activation!r}'
            )
        attention = functools.partial(
            MultiHeadAttention, width, heads, dropout=dropout, bias=bias, dtype=dtype
        )
        norm = functools.partial(LayerNorm, width, eps=eps, bias=bias, dtype=dtype)
        self.self_attn, self.norm1, self.norm2 = attention(key=keys[0]), norm(), norm()
        self.linear1 = Linear(width, hidden, bias=bias, dtype=dtype, key=keys[1])
        self.linear2 = Linear(hidden, width, bias=bias, dtype=dtype, key=keys[2])
        if self._attends_to_memory:
            self.multihead_attn, self.norm3 = attention(key=keys[3]), norm()
        self.activation = (
            activation if callable(activation) else relu if activation == "relu" else gelu
        )
        self.dropout, self.norm_first = checked_fraction(name, "dropout", dropout), bool(norm_first)

    def _run(
        self,
        x: Operand,
        mask: Operand | None,
        causal: bool,
        cache: KeyValueCache | None,
        key: Tensor | None,
        *to_memory: Callable[..., Tensor],
    ) -> Any:
        def attend(h: Tensor, key: Tensor | None) -> Any:
            nonlocal cache
            if cache is None:
                return self.self_attn(h, mask=mask, causal=causal, key=key)
            h, cache = self.self_attn(h, mask=mask, causal=causal, cache=cache, key=key)
            return h

        def feed_forward(h: Tensor, key: Tensor | None) -> Tensor:
            return self.linear2(dropout(self.activation(self.linear1(h)), self.dropout, key))

        y = tensor_of(x, self.norm1.weight)
        parts: list[Callable[..., Tensor]] = [attend, *to_memory, feed_forward]
        for i, part in enumerate(parts):
            inner, outer = (None, None) if key is None else random.split(random.fold_in(key, i))
            norm = getattr(self, f"norm{i + 1}")
            y = y + dropout(part(norm(y) if self.norm_first else y, key=inner), self.dropout, outer)
            y = y if self.norm_first else norm(y)
        return y if cache is None else (y, cache)


class TransformerEncoderLayer(_Block, init=False):
    """Self-attention and then a feed-forward network of `hidden` units, each with a residual.

    Each is followed by a layer norm, or with `norm_first` preceded by it.
    """

    _attends_to_memory = False

    @overload
    def __call__(
        self,
        x: Operand,
        *,
        mask: Operand | None = None,
        causal: bool = False,
        cache: None = None,
        key: Tensor | None = None,
    ) -> Tensor: ...
    @overload
    def __call__(
        self,
        x: Operand,
        *,
        mask: Operand | None = None,
        causal: bool = False,
        cache: KeyValueCache,
        key: Tensor | None = None,
    ) -> tuple[Tensor, KeyValueCache]: ...
    def __call__(
        self,
        x: Operand,
        *,
        mask: Operand | None = None,
        causal: bool = False,
        cache: KeyValueCache | None = None,
        key: Tensor | None = None,
    ) -> Any:
        """The arguments are as for `MultiHeadAttention`: with a `cache` it gives `(y, cache)`."""
        return self._run(x, mask, causal, cache, key)


class TransformerDecoderLayer(_Block, init=False):
    """`TransformerEncoderLayer`, with attention to an encoder's output between its two parts."""

    _attends_to_memory = True

    @overload
    def __call__(
        self,
        x: Operand,
        memory: Operand,
        *,
        mask: Operand | None = None,
        memory_mask: Operand | None = None,
        causal: bool = False,
        cache: None = None,
        key: Tensor | None = None,
    ) -> Tensor: ...
    @overload
    def __call__(
        self,
        x: Operand,
        memory: Operand,
        *,
        mask: Operand | None = None,
        memory_mask: Operand | None = None,
        causal: bool = False,
        cache: KeyValueCache,
        key: Tensor | None = None,
    ) -> tuple[Tensor, KeyValueCache]: ...
    def __call__(
        self,
        x: Operand,
        memory: Operand,
        *,
        mask: Operand | None = None,
        memory_mask: Operand | None = None,
        causal: bool = False,
        cache: KeyValueCache | None = None,
        key: Tensor | None = None,
    ) -> Any:
        """`memory_mask` is true where `x` may look at `memory`. `mask` is for self-attention."""
        to_memory = functools.partial(self.multihead_attn, context=memory, mask=memory_mask)
        return self._run(x, mask, causal, cache, key, to_memory)
