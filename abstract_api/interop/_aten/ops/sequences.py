"""Attention and recurrent layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from abstract_api import nn
from abstract_api._array import namespace as xp
from abstract_api._array.nn.attention import attend
from abstract_api._array.tensor import Tensor
from abstract_api._core.dims import same
from abstract_api._transforms.control.scan import scan
from abstract_api.interop._aten.ops.table import NextKey, aten
from abstract_api.nn._layers.linear import affine
from abstract_api.nn._layers.recurrent import gru_step, lstm_step

_State = tuple[Tensor, ...]


@aten("scaled_dot_product_attention", random=True)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    next_key: NextKey,
) -> Tensor:
    if causal and not same(query.shape[-2], key.shape[-2]):
        # torch puts the first query level with the first key, and we the last with the last.
        mask, causal = xp.arange(query.shape[-2])[:, None] >= xp.arange(key.shape[-2]), False
    if isinstance(scale, Tensor):  # It was computed from a symbolic size.
        query, scale = query * xp.astype(scale, query.dtype), 1.0
    if enable_gqa and not same(key.shape[-3], value.shape[-3]):
        key, value = (xp.repeat(x, query.shape[-3] // x.shape[-3], axis=-3) for x in (key, value))
    if not dropout:
        return nn.attention(query, key, value, mask=mask, causal=causal, scale=scale)

    def drop(weights: Tensor) -> Tensor:
        return nn.dropout(weights, dropout, next_key())

    return attend(query, key, value, mask, causal=causal, scale=scale, dropout=drop)


def _one_direction(
    step: Callable[..., _State],
    x: Tensor,
    state: _State,
    weights: Sequence[Tensor],
    has_biases: bool,
    reverse: bool,
) -> tuple[_State, Tensor]:
    input_bias, hidden_bias = weights[2:4] if has_biases else (None, None)
    projection = weights[-1] if len(weights) % 2 else None

    def advance(state: _State, from_input: Tensor) -> tuple[_State, Tensor]:
        h, *rest = step(from_input, affine(state[0], weights[1], hidden_bias), state)
        h = h if projection is None else affine(h, projection, None)
        return (h, *rest), h

    return scan(advance, state, affine(x, weights[0], input_bias), reverse=reverse)


def _recurrent(step: Callable[..., _State]) -> Callable[..., _State]:
    def run(
        x: Tensor,
        initial: Any,
        weights: Sequence[Tensor],
        has_biases: bool,
        layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
        *,
        next_key: NextKey,
    ) -> _State:
        initial = [initial] if isinstance(initial, Tensor) else initial
        count = len(weights) // (layers * (1 + bidirectional))
        x, final = xp.swapaxes(x, 0, 1) if batch_first else x, list[_State]()
        for layer in range(layers):
            if layer and train and dropout:
                x = nn.dropout(x, dropout, next_key())
            outputs = []
            for reverse in (False, True)[: 1 + bidirectional]:
                i = len(final)
                state, own = tuple(h[i] for h in initial), weights[i * count : (i + 1) * count]
                last, y = _one_direction(step, x, state, own, has_biases, reverse)
                outputs.append(y)
                final.append(last)
            x = xp.concat(outputs, axis=-1)
        return xp.swapaxes(x, 0, 1) if batch_first else x, *map(xp.stack, zip(*final, strict=True))

    return run


aten("lstm.input", random=True)(_recurrent(lstm_step))
aten("gru.input", random=True)(_recurrent(gru_step))
aten("rnn_tanh.input", random=True)(_recurrent(lambda x, h, _: (xp.tanh(x + h),)))
aten("rnn_relu.input", random=True)(_recurrent(lambda x, h, _: (nn.relu(x + h),)))
