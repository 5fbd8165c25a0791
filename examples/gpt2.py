"""Continue a prompt with any GPT-2 checkpoint, from the Hugging Face hub or a folder."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import track
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import abstract_api as ab
from abstract_api import Tensor, nn
from abstract_api.errors import ArgumentError, FormatError
from pretrained import load_weights, locate, read_config, read_json

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(
        ["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], partial(nn.gelu, approximate=True)
    ),
    "gelu": nn.gelu,
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "relu": nn.relu,
    "leaky_relu": nn.leaky_relu,
    "silu": nn.silu,
    "swish": nn.silu,
    "tanh": ab.tanh,
}


@dataclasses.dataclass(frozen=True)
class Config:
    """What matters here of config.json, with the defaults of transformers."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_inner: int | None = None
    n_layer: int = 12
    n_head: int = 12
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True


# The model. Its fields are named as in the checkpoints, and nothing in it names a backend.


class Dense(nn.Module):
    """Like nn.Linear, but GPT-2 stores the weight as (inputs, outputs)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self.weight, self.bias = ab.zeros((inputs, outputs)), ab.zeros(outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return x @ self.weight + self.bias


class Block(nn.Module):
    def __init__(self, config: Config, depth: int) -> None:
        width, inner = config.n_embd, config.n_inner or 4 * config.n_embd
        self.ln_1 = nn.LayerNorm(width, eps=config.layer_norm_epsilon)
        self.attn = {"c_attn": Dense(width, 3 * width), "c_proj": Dense(width, width)}
        self.ln_2 = nn.LayerNorm(width, eps=config.layer_norm_epsilon)
        self.mlp = {"c_fc": Dense(width, inner), "c_proj": Dense(inner, width)}
        self.activation = ACTIVATIONS[config.activation_function]
        self.heads = config.n_head
        scale = (width // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
        self.scale = scale / (depth + 1) if config.scale_attn_by_inverse_layer_idx else scale

    def __call__(self, x: Tensor, cache: nn.KeyValueCache) -> tuple[Tensor, nn.KeyValueCache]:
        batch, length, _ = x.shape
        projected = self.attn["c_attn"](self.ln_1(x)).reshape(batch, length, 3, self.heads, -1)
        query, key, value = ab.unstack(ab.permute_dims(projected, (2, 0, 3, 1, 4)))
        cache = cache.append(key, value)
        y = nn.attention(query, cache.keys, cache.values, mask=cache.mask(length), scale=self.scale)
        x = x + self.attn["c_proj"](ab.permute_dims(y, (0, 2, 1, 3)).reshape(x.shape))
        return x + self.mlp["c_proj"](self.activation(self.mlp["c_fc"](self.ln_2(x)))), cache


class GPT2(nn.Module):
    def __init__(self, config: Config, key: Tensor) -> None:
        self.config, keys = config, ab.random.split(key, 3)
        self.wte = nn.Embedding(config.vocab_size, config.n_embd, key=keys[0])
        self.wpe = nn.Embedding(config.n_positions, config.n_embd, key=keys[1])
        self.h = [Block(config, depth) for depth in range(config.n_layer)]
        self.ln_f = nn.LayerNorm(config.n_embd, eps=config.layer_norm_epsilon)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False, key=keys[2])

    def __call__(
        self, tokens: Tensor, caches: Sequence[nn.KeyValueCache]
    ) -> tuple[Tensor, list[nn.KeyValueCache]]:
        """The logits of the token after `tokens`, which follow what is in the caches."""
        x = self.wte(tokens) + self.wpe(caches[0].length + ab.arange(tokens.shape[1]))
        filled = []
        for block, cache in zip(self.h, caches, strict=True):
            x, cache = block(x, cache)
            filled.append(cache)
        return self.lm_head(self.ln_f(x[:, -1])), filled


def generate(
    model: GPT2, prompt: list[int], count: int, stops: Collection[int]
) -> Iterator[tuple[int, Tensor]]:
    """Up to `count` greedy tokens, each with its logits. One of `stops` is the last."""
    config, device = model.config, model.wte.weight.device
    capacity = len(prompt) + count - 1
    if not prompt:
        raise ArgumentError("the prompt is empty. To start from nothing, use '<|endoftext|>'.")
    if capacity > config.n_positions:
        raise ArgumentError(
            f"the prompt has {len(prompt)} tokens, and with {count} more that is beyond the "
            f"model's {config.n_positions} positions. Shorten it, or lower --tokens."
        )
    size = config.n_embd // config.n_head
    caches = [
        nn.KeyValueCache.empty(1, config.n_head, capacity, size, device=device) for _ in model.h
    ]
    # The caches never change shape, so there is one trace for the prompt and one for all tokens.
    # Donating them lets each step write its keys and values in place.
    step, tokens = ab.jit(GPT2.__call__, donate_argnums=2), prompt
    for _ in range(count):
        logits, caches = step(model, ab.asarray([tokens], device=device), caches)
        tokens = [int(ab.argmax(logits))]
        yield tokens[0], logits[0]
        if tokens[0] in stops:
            return


# Loading a checkpoint.


def load(name: str) -> tuple[GPT2, Tokenizer, list[int]]:
    """The model in float32, its tokenizer, and the tokens that end a text."""
    settings = read_config(name)
    kind = settings.get(
        "model_type", "gpt2" if "n_embd" in settings else None
    )  # Old checkpoints lack it.
    if kind != "gpt2":
        raise FormatError(f"the model_type of {name!r} is {kind!r}, not 'gpt2'")
    config = Config(**{k: v for k, v in settings.items() if k in Config.__annotations__})
    if config.activation_function not in ACTIVATIONS:
        raise FormatError(
            f"the activation {config.activation_function!r} is not one of {', '.join(ACTIVATIONS)}"
        )
    folder = locate(name, "*.json", "merges.txt", "model*.safetensors")
    tokenizer = load_tokenizer(folder)
    ends = (read_json(folder / "generation_config.json") or settings).get("eos_token_id")
    stops = [ends] if isinstance(ends, int) else ends or []
    return load_model(folder, config), tokenizer, stops


def load_model(folder: Path, config: Config) -> GPT2:
    # Shapes alone: no time or memory goes into weights that are about to be replaced.
    shapes: GPT2 = ab.infer_shapes(partial(GPT2, config), ab.random.key(0))
    tied = ("wte.weight", "lm_head.weight") if config.tie_word_embeddings else ()
    return load_weights(folder, shapes, "transformer.", tied)


def load_tokenizer(folder: Path) -> Tokenizer:
    try:
        if (folder / "tokenizer.json").exists():
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        else:
            files = str(folder / "vocab.json"), str(folder / "merges.txt")
            tokenizer = Tokenizer(models.BPE.from_file(*files))
            spaced = read_json(folder / "tokenizer_config.json").get("add_prefix_space", False)
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=spaced)
            tokenizer.decoder = decoders.ByteLevel()
            added = read_json(folder / "added_tokens.json")
            tokenizer.add_tokens(sorted(added, key=added.__getitem__))
            tokenizer.add_special_tokens(["<|endoftext|>"])
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise FormatError(
            f"{folder} needs a readable tokenizer.json, or vocab.json and merges.txt: {error}"
        ) from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--tokens", type=int, default=20, help="how many to add, at most")
    arguments = parser.parse_args(argv)
    try:
        if arguments.tokens < 1:
            raise ArgumentError(f"--tokens must be 1 or more, not {arguments.tokens}")
        with ab.context(arguments.backend):
            model, tokenizer, stops = load(arguments.model)
        # A shell may pass bytes that are not UTF-8, which the tokenizer would refuse.
        prompt = tokenizer.encode(arguments.prompt.encode(errors="replace").decode()).ids
        steps = generate(model, prompt, arguments.tokens, stops)
        console = Console(stderr=True)
        shown = track(steps, "Generating", arguments.tokens, console=console, transient=True)
        tokens = [token for token, _ in shown]
    except (ab.errors.Error, OSError) as error:
        sys.exit(f"error: {error}")
    print(tokenizer.decode(prompt + tokens))


if __name__ == "__main__":
    main()
