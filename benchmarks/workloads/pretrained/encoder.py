"""A BERT encoder, all-MiniLM-L6-v2, against onnxruntime on an export that was tuned for it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

import abstract_api as ab
from abstract_api import Tensor, nn
from harness.rows import Contestant, Pair, Row, Work, repeating

MODEL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
LAYERS, HEADS, WIDTH = 6, 12, 384
WEIGHTS = LAYERS * 12 * WIDTH**2


def encode(weights: Mapping[str, Tensor], tokens: Tensor, mask: Tensor, kinds: Tensor) -> Tensor:
    def dense(name: str, x: Tensor) -> Tensor:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name: str, x: Tensor) -> Tensor:
        scale, bias = (weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return nn.layer_norm(x, scale, bias, eps=1e-12)

    def heads(x: Tensor) -> Tensor:
        return ab.permute_dims(x.reshape(*tokens.shape, HEADS, -1), (0, 2, 1, 3))

    word, position, kind = (
        weights[f"embeddings.{name}_embeddings.weight"]
        for name in ("word", "position", "token_type")
    )
    x = norm("embeddings", word[tokens] + kind[kinds] + position[: tokens.shape[1]])
    for layer in (f"encoder.layer.{i}" for i in range(LAYERS)):
        q, k, v = (
            heads(dense(f"{layer}.attention.self.{name}", x)) for name in ("query", "key", "value")
        )
        y = ab.permute_dims(nn.attention(q, k, v, mask=mask[:, None, None] > 0), (0, 2, 1, 3))
        x = norm(
            f"{layer}.attention.output",
            x + dense(f"{layer}.attention.output.dense", y.reshape(x.shape)),
        )
        y = nn.gelu(dense(f"{layer}.intermediate.dense", x))
        x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", y))
    return x


def data(shape: tuple[int, int]) -> dict[str, Any]:
    tokens = np.random.default_rng(0).integers(1000, 30_000, shape)
    return {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "token_type_ids": 0 * tokens,
    }


def ours(shape: tuple[int, int]) -> Contestant:
    from huggingface_hub import hf_hub_download

    with ab.context("numpy"):
        weights = ab.load(hf_hub_download(MODEL, "model.safetensors"))
        return repeating(partial(ab.jit(encode), weights, *map(ab.asarray, data(shape).values())))


def with_onnxruntime(shape: tuple[int, int]) -> Contestant:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    session, feeds = (
        onnxruntime.InferenceSession(hf_hub_download(EXPORT, "onnx/model.onnx")),
        data(shape),
    )
    return repeating(lambda: session.run(None, feeds)[0])


def rows() -> Iterator[Row]:
    for batch, length in (1, 16), (8, 128):
        flops = 2 * batch * length * (WEIGHTS + LAYERS * 2 * length * WIDTH)
        yield Row(
            f"encoder-{batch}x{length}",
            f"all-MiniLM-L6-v2, {batch} x {length} tokens, jit",
            {"numpy": partial(ours, (batch, length))},
            {"onnxruntime": partial(with_onnxruntime, (batch, length))},
            [Pair("numpy", "onnxruntime", 1.15)],
            tolerance=1e-4,
            work=Work(flops=flops),
        )
