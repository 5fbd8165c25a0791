"""Chat with any Llama checkpoint, from the Hugging Face hub or a folder."""

from __future__ import annotations

import argparse
import dataclasses
import math
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from rich.console import Console

import abstract_api as ab
from abstract_api import Tensor, nn
from abstract_api.errors import ArgumentError, FormatError
from chat import Chat
from pretrained import load_weights, locate, read_config, stores_apart

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BITS: dict[str, Literal[4, 8]] = {"int8": 8, "int4": 4}
TIED = "embed_tokens.weight", "lm_head.weight"
Caches = Sequence[nn.KeyValueCache | None]


@dataclasses.dataclass(frozen=True)
class Config:
    """What matters here of config.json, with the defaults of transformers."""

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = 0
    head_dim: int = 0
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    frequencies: tuple[float, ...] = ()


# The model. Its fields are named as in the checkpoints, and nothing in it names a backend.


class Block(nn.Module):
    def __init__(self, config: Config, key: Tensor) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        linear = partial(nn.Linear, bias=config.attention_bias, key=key)
        self.input_layernorm = nn.RMSNorm(width, eps=config.rms_norm_eps)
        self.self_attn = {
            "q_proj": linear(width, queries),
            "k_proj": linear(width, keys),
            "v_proj": linear(width, keys),
            "o_proj": linear(queries, width),
        }
        linear = partial(nn.Linear, bias=config.mlp_bias, key=key)
        self.post_attention_layernorm = nn.RMSNorm(width, eps=config.rms_norm_eps)
        self.mlp = {
            "gate_proj": linear(width, inner),
            "up_proj": linear(width, inner),
            "down_proj": linear(inner, width),
        }
        self.config = config

    def __call__(
        self, x: Tensor, positions: Tensor, cache: nn.KeyValueCache | None
    ) -> tuple[Tensor, nn.KeyValueCache | None]:
        h, heads = self.input_layernorm(x), (*x.shape[:2], -1, self.config.head_dim)
        q, k, v = (self.self_attn[f"{n}_proj"](h).reshape(heads).swapaxes(1, 2) for n in "qkv")
        q, k = (
            nn.rotary_embedding(y, positions, frequencies=self.config.frequencies) for y in (q, k)
        )
        if cache is None:
            h = nn.attention(q, k, v, causal=True)
        else:
            cache = cache.append(k, v)
            h = nn.attention(q, cache.keys, cache.values, mask=cache.mask(x.shape[1]))
        x = x + self.self_attn["o_proj"](h.swapaxes(1, 2).flatten(2))
        h, mlp = self.post_attention_layernorm(x), self.mlp
        return x + mlp["down_proj"](nn.silu(mlp["gate_proj"](h)) * mlp["up_proj"](h)), cache


class Llama(nn.Module):
    def __init__(self, config: Config, key: Tensor) -> None:
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, key=key)
        self.layers = [Block(config, key) for _ in range(config.num_hidden_layers)]
        self.norm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        head = nn.Linear(config.hidden_size, config.vocab_size, bias=False, key=key)
        is_tied = config.tie_word_embeddings
        self.lm_head = head.replace(weight=self.embed_tokens.weight) if is_tied else head

    def __call__(self, tokens: Tensor) -> Tensor:
        """For each of (batch, length) tokens, the logits of the next."""
        return self.lm_head(self.features(tokens, [None] * len(self.layers))[0])

    def step(self, tokens: Tensor, caches: Caches) -> tuple[Tensor, Caches]:
        """The logits of the token after `tokens`, which follow what is in the caches."""
        x, caches = self.features(tokens, caches)
        return self.lm_head(x[:, -1]), caches

    def features(self, tokens: Tensor, caches: Caches) -> tuple[Tensor, Caches]:
        # However few bits the weights have, what flows between the layers is float32.
        x, filled = self.embed_tokens(tokens).astype(ab.float32), []
        positions = ab.arange(tokens.shape[1], device=x.device)
        positions = positions if caches[0] is None else positions + caches[0].length
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = layer(x, positions, cache)
            filled.append(cache)
        return self.norm(x), filled


# The caches never change shape, so there is one trace for a prompt and one for all tokens.
# Donating them lets each step write its keys and values in place.
step = ab.jit(Llama.step, donate_argnums=2)
sample = ab.jit(nn.sample_logits)


def generate(
    model: Llama, prompt: list[int], count: int, seed: int = 0, **sampling: Any
) -> Iterator[tuple[int, Tensor]]:
    """`count` tokens, each with its logits. `sampling` is for `nn.sample_logits`."""
    config, device = model.config, model.norm.weight.device
    capacity = len(prompt) + count - 1
    if not prompt or capacity > config.max_position_embeddings:
        raise ArgumentError(
            f"the prompt has {len(prompt)} tokens. It needs at least one, and with {count} more "
            f"must fit the model's {config.max_position_embeddings} positions."
        )
    shape = 1, config.num_key_value_heads, capacity, config.head_dim
    caches: Caches = [nn.KeyValueCache.empty(*shape, device=device) for _ in model.layers]
    tokens, sampling = prompt, {"temperature": 0, **sampling}
    for key in ab.random.split(ab.random.key(seed, device), count):
        logits, caches = step(model, ab.asarray([tokens], device=device), caches)
        tokens = [int(sample(key, logits, **sampling)[0])]
        yield tokens[0], logits[0]


# Loading a checkpoint.


def load(name: str, dtype: ab.DType = ab.float32) -> Llama:
    """The model, with weights of this dtype."""
    config = config_of(name, read_config(name))
    folder = locate(name, "*.json", "model*.safetensors")
    # As in transformers, a head that is stored with values of its own is not tied.
    if config.tie_word_embeddings and stores_apart(folder, "model.", TIED):
        config = dataclasses.replace(config, tie_word_embeddings=False)
    # Shapes alone: no time or memory goes into weights that are about to be replaced.
    shapes: Llama = ab.infer_shapes(partial(Llama, config), ab.random.key(0)).astype(dtype)
    return load_weights(folder, shapes, "model.", TIED if config.tie_word_embeddings else ())


def config_of(name: str, settings: dict[str, Any]) -> Config:
    kind = settings.get("model_type"), settings.get("hidden_act", "silu")
    if kind != ("llama", "silu"):
        raise FormatError(
            f"the model_type and hidden_act of {name!r} are {kind}, not llama and silu"
        )
    config = Config(
        **{k: v for k, v in settings.items() if k in Config.__annotations__ and v is not None}
    )
    size = config.head_dim or config.hidden_size // config.num_attention_heads
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    try:
        frequencies = rotary_frequencies(
            size, {"rope_theta": settings.get("rope_theta", 1e4), **rope}
        )
    except KeyError as error:
        raise FormatError(f"the rope settings of {name!r} lack {error}") from None
    return dataclasses.replace(
        config,
        num_key_value_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=size,
        frequencies=frequencies,
    )


def rotary_frequencies(size: int, rope: dict[str, Any]) -> tuple[float, ...]:
    rates = float(rope["rope_theta"]) ** (np.arange(0, size, 2) / -size)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "linear":
        rates /= rope["factor"]
    elif kind == "llama3":  # Long waves are stretched, short ones kept, and those between blended.
        turns = rates * rope["original_max_position_embeddings"] / math.tau
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        rates *= kept + (1 - kept) / rope["factor"]
    elif kind not in ("default", "dynamic"):  # Within the model's positions, those two are equal.
        raise FormatError(f"the rope type {kind!r} is not default, dynamic, linear or llama3")
    return tuple(rates.tolist())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder")
    parser.add_argument("--backend", default="numpy")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="float32", help="of the weights"
    )
    parser.add_argument("--quantize", choices=BITS)
    parser.add_argument("--tokens", type=int, default=128, help="how many to add, at most")
    parser.add_argument(
        "--temperature", type=float, help="by default 0, or 1 with --top-k or --top-p"
    )
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args(argv)
    try:
        if given.tokens < 1:
            raise ArgumentError(f"--tokens must be 1 or more, not {given.tokens}")
        with Console(stderr=True).status("Loading the model"), ab.context(given.backend):
            model, chat = load(given.model, getattr(ab, given.dtype)), Chat(given.model)
            model = nn.quantize(model, BITS[given.quantize]) if given.quantize else model
        sampling = {"top_k": given.top_k, "top_p": given.top_p}
        usual = int(any(value is not None for value in sampling.values()))
        sampling["temperature"] = usual if given.temperature is None else given.temperature
        steps = generate(model, chat.prompt(given.prompt), given.tokens, given.seed, **sampling)
        chat.stream(token for token, _ in steps)
    except (ab.errors.Error, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
