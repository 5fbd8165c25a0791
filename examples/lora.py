"""Teach a Llama checkpoint a few answers by LoRA, which trains under 1% of its parameters."""

from __future__ import annotations

import argparse
import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

import abstract_api as ab
import llama
from abstract_api import Tensor, nn
from abstract_api.errors import ArgumentError, FormatError
from chat import Chat

ADAPTED = "q_proj", "v_proj"
IGNORED = -100
PAIRS = [
    ("What is a tensor handle?", "An immutable value with a dtype, a shape and an owner."),
    ("What does a backend supply?", "Two conversions and a table of kernels."),
    ("Where do random numbers come from?", "From explicit keys, so every backend draws the same."),
    ("What checks a new backend?", "One conformance suite, which holds them all to account."),
]


def with_lora(model: llama.Llama, rank: int, key: Tensor) -> llama.Llama:
    """The model frozen, with an adapter on the projections of queries and values."""
    keys = (ab.random.fold_in(key, i) for i in itertools.count())

    def adapt(name: str, layer: nn.Linear) -> nn.Module:
        return (
            nn.LoRA(layer, rank, alpha=2 * rank, key=next(keys))
            if name.endswith(ADAPTED)
            else layer
        )

    return nn.freeze(model).map_modules(adapt)


def loss(adapters: dict[str, Tensor], model: llama.Llama, tokens: Tensor, labels: Tensor) -> Tensor:
    return nn.cross_entropy(model.replace(adapters)(tokens), labels, ignore_index=IGNORED)


class Trainer:
    """Only the adapters go in and out of a step. The rest of the model is read where it lies."""

    def __init__(self, model: llama.Llama, rate: float) -> None:
        self.model, self.adapters = model, nn.partition(model)[0]
        optimizer = ab.optim.adamw(rate)
        self.state = optimizer.init(self.adapters)

        @ab.jit
        def step(
            adapters: dict[str, Tensor], state: ab.optim.State, model: llama.Llama, *batch: Tensor
        ) -> tuple[Tensor, tuple[dict[str, Tensor], ab.optim.State]]:
            value, grads = ab.value_and_grad(loss)(adapters, model, *batch)
            return value, optimizer.update(grads, state, adapters)

        self._step = step

    def step(self, tokens: NDArray[np.int64], labels: NDArray[np.int64]) -> float:
        batch = ab.to_device((tokens, labels), self.state.step.device)
        value, (self.adapters, self.state) = self._step(
            self.adapters, self.state, self.model, *batch
        )
        if not ab.isfinite(value):
            raise ArgumentError(f"the loss has become {float(value)}. Try a lower --rate.")
        return float(value)

    def merged(self) -> llama.Llama:
        """A plain model again, as quick to run as the first."""
        tuned = self.model.replace(self.adapters)
        return tuned.map_modules(
            lambda _, layer: layer.merge() if isinstance(layer, nn.LoRA) else layer
        )


def encoded(chat: Chat, pairs: Sequence[tuple[str, str]]) -> tuple[NDArray[np.int64], ...]:
    """Rows of tokens, padded at the end, and the next token wherever that is part of a reply."""
    rows = [
        (
            chat.prompt(prompt),
            chat.tokenizer.encode(reply, add_special_tokens=False).ids + chat.stops[-1:],
        )
        for prompt, reply in pairs
    ]
    tokens = np.zeros((len(rows), max(len(a + b) for a, b in rows)), np.int64)
    labels = np.full_like(tokens, IGNORED)
    for i, (prompt, reply) in enumerate(rows):
        tokens[i, : len(prompt + reply)] = prompt + reply
        labels[i, len(prompt) : len(prompt + reply)] = reply
    return tokens[:, :-1], labels[:, 1:]


def read_pairs(path: Path) -> list[tuple[str, str]]:
    try:
        lines = filter(str.strip, path.read_text("utf-8-sig").split("\n"))
        pairs = [(row["prompt"], row["reply"]) for row in map(json.loads, lines)]
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(
            f'each line of {path} is JSON with a "prompt" and a "reply": {error!r}'
        ) from None
    if not pairs:
        raise FormatError(f"{path} is empty")
    if wrong := [text for pair in pairs for text in pair if not isinstance(text, str)]:
        raise FormatError(f"a prompt or a reply in {path} is {json.dumps(wrong[0])}, not a string")
    return pairs


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=llama.DEFAULT_MODEL, help="a hub name or a folder")
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--data", type=Path, help='lines of {"prompt": ..., "reply": ...}')
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--rate", type=float, default=1e-3)
    parser.add_argument("--save", type=Path, help="a .safetensors file to store the adapters in")
    parser.add_argument("--load", type=Path, help="stored adapters of this rank to go on from")
    given, console = parser.parse_args(argv), Console(stderr=True)
    try:
        if given.steps < 1:
            raise ArgumentError(f"--steps must be 1 or more, not {given.steps}")
        if given.save and given.save.suffix != ".safetensors":
            raise ArgumentError(f"--save needs a .safetensors file, not {given.save}")
        pairs = read_pairs(given.data) if given.data else PAIRS
        with console.status("Loading the model"), ab.context(given.backend):
            model, chat, key = llama.load(given.model), Chat(given.model), ab.random.key(0)
        trainer, data = Trainer(with_lora(model, given.rank, key), given.rate), encoded(chat, pairs)
        if given.load:
            trainer.adapters = ab.load(given.load, trainer.adapters)
        epochs = (
            ab.batches(data, min(4, len(pairs)), key=ab.random.fold_in(key, i), drop_last=True)
            for i in itertools.count()
        )
        batches = itertools.islice(itertools.chain.from_iterable(epochs), given.steps)
        losses = [
            trainer.step(*batch)
            for batch in track(batches, "Training", given.steps, console=console)
        ]
        if given.save:
            ab.save(given.save, trainer.adapters, metadata={"alpha": str(2 * given.rank)})
        print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.\n\n{pairs[0][0]}")
        chat.stream(
            token for token, _ in llama.generate(trainer.merged(), chat.prompt(pairs[0][0]), 24)
        )
    except (ab.errors.Error, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
