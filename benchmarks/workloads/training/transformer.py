"""A training step of a causal, pre-norm transformer, with cross-entropy and AdamW."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

import abstract_api as ab
from abstract_api import nn
from harness.rows import Contestant, Pair, Row, Work
from workloads.training import steps
from workloads.training.weights import TOLERANCE, initial_weights

RATE, BETA1, BETA2, DECAY = 1e-3, 0.9, 0.999, 0.01
EPS = 1e-6
"""The gradient of the keys' bias is rounding noise, which the usual 1e-8 would turn into steps."""


class Size(NamedTuple):
    batch: int
    length: int
    width: int
    heads: int
    layers: int
    vocabulary: int

    def __str__(self) -> str:
        return f"{self.layers} layers, width {self.width}, {self.batch} x {self.length} tokens"


SIZE = Size(batch=8, length=128, width=128, heads=4, layers=4, vocabulary=1024)
TINY = Size(batch=2, length=4, width=8, heads=2, layers=1, vocabulary=16)


def data(size: Size) -> tuple[Any, Any]:
    tokens = np.random.default_rng(0).integers(size.vocabulary, size=(size.batch, size.length + 1))
    return tokens[:, :-1].copy(), tokens[:, 1:].copy()


class Block(nn.Module):
    def __init__(self, size: Size, key: ab.Tensor) -> None:
        keys = ab.random.split(key, 3)
        self.attention_norm = nn.LayerNorm(size.width)
        self.attention = nn.MultiHeadAttention(size.width, size.heads, key=keys[0])
        self.mlp_norm = nn.LayerNorm(size.width)
        self.up = nn.Linear(size.width, 4 * size.width, key=keys[1])
        self.down = nn.Linear(4 * size.width, size.width, key=keys[2])

    def __call__(self, x: ab.Tensor) -> ab.Tensor:
        x = x + self.attention(self.attention_norm(x), causal=True)
        return x + self.down(nn.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self, size: Size, key: ab.Tensor) -> None:
        keys = ab.random.split(key, 3 + size.layers)
        self.tokens = nn.Embedding(size.vocabulary, size.width, key=keys[0])
        self.positions = nn.Embedding(size.length, size.width, key=keys[1])
        self.blocks = [Block(size, key) for key in keys[3:]]
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, size.vocabulary, key=keys[2])

    def __call__(self, tokens: ab.Tensor) -> ab.Tensor:
        x = self.tokens(tokens) + self.positions(ab.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def ours(size: Size, device: Any = "torch:cpu", **options: Any) -> Contestant:
    adamw = ab.optim.adamw(RATE, betas=(BETA1, BETA2), eps=EPS, weight_decay=DECAY)
    return steps.with_ours(partial(Transformer, size), adamw, data(size), device, **options)


class TorchAttention(torch.nn.MultiheadAttention):
    def causal(self, x: torch.Tensor) -> Any:
        """The fused kernel itself, without the copies that the layer's own `forward` makes."""
        projected = functional.linear(x, self.in_proj_weight, self.in_proj_bias)
        parts = projected.chunk(3, dim=-1)
        q, k, v = (y.view(*x.shape[:2], self.num_heads, -1).transpose(1, 2) for y in parts)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out_proj(y.transpose(1, 2).reshape(x.shape))


class TorchBlock(torch.nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.attention_norm = torch.nn.LayerNorm(size.width)
        self.attention = TorchAttention(size.width, size.heads)
        self.mlp_norm = torch.nn.LayerNorm(size.width)
        self.up = torch.nn.Linear(size.width, 4 * size.width)
        self.down = torch.nn.Linear(4 * size.width, size.width)

    def forward(self, x: torch.Tensor) -> Any:
        x = x + self.attention.causal(self.attention_norm(x))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class TorchTransformer(torch.nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens = torch.nn.Embedding(size.vocabulary, size.width)
        self.positions = torch.nn.Embedding(size.length, size.width)
        self.blocks = torch.nn.Sequential(*(TorchBlock(size) for _ in range(size.layers)))
        self.norm = torch.nn.LayerNorm(size.width)
        self.head = torch.nn.Linear(size.width, size.vocabulary)

    def forward(self, tokens: torch.Tensor) -> Any:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions(positions))))


def with_torch(
    size: Size,
    device: str = "cpu",
    compiled: bool = False,
    fused: bool | None = None,
    mixed: bool = False,
) -> Contestant:
    adamw = partial(
        torch.optim.AdamW, lr=RATE, betas=(BETA1, BETA2), eps=EPS, weight_decay=DECAY, fused=fused
    )
    return steps.with_torch(
        TorchTransformer(size), adamw, data(size), device, compiled, mixed=mixed
    )


def with_jax(size: Size) -> Contestant:
    import jax
    import jax.numpy as jnp

    def loss(p: dict[str, Any], tokens: Any, labels: Any) -> Any:
        def linear(prefix: str, x: Any) -> Any:
            return x @ p[f"{prefix}weight"].T + p[f"{prefix}bias"]

        def norm(prefix: str, x: Any) -> Any:
            return jax.nn.standardize(x, epsilon=1e-5) * p[f"{prefix}weight"] + p[f"{prefix}bias"]

        x = p["tokens.weight"][tokens] + p["positions.weight"]
        for at in (f"blocks.{i}." for i in range(size.layers)):
            projected = linear(f"{at}attention.in_proj_", norm(f"{at}attention_norm.", x))
            parts = (y.reshape(*tokens.shape, size.heads, -1) for y in jnp.split(projected, 3, -1))
            y = jax.nn.dot_product_attention(*parts, is_causal=True)
            x = x + linear(f"{at}attention.out_proj.", y.reshape(x.shape))
            y = jax.nn.gelu(linear(f"{at}up.", norm(f"{at}mlp_norm.", x)), approximate=False)
            x = x + linear(f"{at}down.", y)
        return steps.jax_cross_entropy(linear("head.", norm("norm.", x)), labels)

    def step(state: Any, tokens: Any, labels: Any) -> tuple[Any, Any]:
        p, m, v, t = state
        value, grads = jax.value_and_grad(loss)(p, tokens, labels)
        t = t + 1
        m = jax.tree.map(lambda m, g: BETA1 * m + (1 - BETA1) * g, m, grads)
        v = jax.tree.map(lambda v, g: BETA2 * v + (1 - BETA2) * g * g, v, grads)
        first, second = 1 - BETA1**t, 1 - BETA2**t

        def update(p: Any, m: Any, v: Any) -> Any:
            return p - RATE * (m / first / (jnp.sqrt(v / second) + EPS) + DECAY * p)

        return (jax.tree.map(update, p, m, v), m, v, t), value

    weights = initial_weights(partial(Transformer, size))
    zeros = jax.tree.map(np.zeros_like, weights)
    state, batch = jax.tree.map(jnp.array, ((weights, zeros, zeros, np.float32(0)), data(size)))
    compiled = jax.jit(step, donate_argnums=0)
    return steps.stepping(compiled, state, batch, lambda s: s[0], jax.block_until_ready)


def row(size: Size = SIZE) -> Row:
    peers = {
        "torch.nn eager": partial(with_torch, size),
        "torch.nn eager, fused AdamW": partial(with_torch, size, fused=True),
        "torch.compile, fused AdamW": partial(with_torch, size, compiled=True, fused=True),
        "jax.jit": partial(with_jax, size),
    }
    pairs = [Pair("numpy", "torch.nn eager", 1)]
    pairs += [Pair("torch", peer, None if peer == "jax.jit" else 1) for peer in peers]
    sides = {"numpy": partial(ours, size, "numpy"), "torch": partial(ours, size)}
    each_token = size.width * (size.layers * (12 * size.width + 2 * size.length) + size.vocabulary)
    work = Work(flops=3 * 2 * size.batch * size.length * each_token)
    title = f"Transformer step, {size}, jit"
    return Row("transformer", title, sides, peers, pairs, TOLERANCE, work=work)
