"""Greedy decoding with examples/gpt2.py, against transformers with its key-value cache."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import abstract_api as ab
from harness.examples import example
from harness.processes import probing
from harness.rows import Contestant, Pair, Results, Row, Work

PROMPT = list(b"Once upon a time")
"""Any 16 tokens cost the same."""
WEIGHTS = 6 * 12 * 768**2 + 50257 * 768
"""Those of distilgpt2 that each token reads."""
UNTIMED = 3
"""The first tokens pay for the prompt and for tracing, and wake the threads."""


def per_token(generate: Callable[[int], Iterator[tuple[int, Any]]], timed: int) -> Contestant:
    """`generate` yields so many tokens, each with its logits. Each call starts from the prompt."""

    def probe() -> tuple[float, Results]:
        steps = generate(UNTIMED + timed)
        found = [next(steps) for _ in range(UNTIMED)]
        start = time.perf_counter()
        found += [next(steps) for _ in range(timed)]
        seconds = time.perf_counter() - start
        tokens, logits = zip(*found, strict=True)
        return seconds / timed, {"tokens": tokens, "logits": [np.asarray(x) for x in logits]}

    return probing(probe)


def _is_weight(x: Any) -> bool:
    """Of a product. distilgpt2's table of positions, which has 1,024 rows, is not one."""
    return bool(x.ndim == 2 and x.shape[0] != 1024)


def ours(name: str, timed: int, device: str, stored: ab.DType = ab.float32) -> Contestant:
    gpt2 = example("gpt2")
    with ab.context(device):
        model, _, _ = gpt2.load(name)
    model = ab.tree.map(lambda x: ab.astype(x, stored, copy=False) if _is_weight(x) else x, model)
    return per_token(lambda count: gpt2.generate(model, PROMPT, count, stops=()), timed)


def with_transformers(
    name: str, timed: int, aligned: bool = False, rounded: bool = False
) -> Contestant:
    import transformers

    model = transformers.GPT2LMHeadModel.from_pretrained(name, dtype=torch.float32).eval()
    if aligned:
        # transformers maps the file, and distilgpt2's has its weights at odd addresses.
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
    if rounded:  # It computes in float32 all the same.
        for parameter in filter(_is_weight, model.parameters()):
            parameter.data.copy_(parameter.data.bfloat16())
    return in_a_bare_loop(model, timed)


def in_a_bare_loop(model: Any, timed: int) -> Contestant:
    """A loop of our own spares transformers the bookkeeping of its own `generate`."""
    import transformers

    names = inspect.signature(model.forward).parameters
    keyword = "cache" if "cache" in names else "past_key_values"  # It differs between versions.

    def generate(count: int) -> Iterator[tuple[int, Any]]:
        tokens, cache = PROMPT, transformers.DynamicCache(config=model.config)
        for _ in range(count):
            with torch.inference_mode():
                logits = model(torch.tensor([tokens]), **{keyword: cache}).logits[0, -1]
                tokens = [int(logits.argmax())]
            yield tokens[0], logits

    return per_token(generate, timed)


def row(name: str = "distilbert/distilgpt2", timed: int = 24) -> Row:
    side, peer = partial(ours, name, timed), partial(with_transformers, name, timed)
    return Row(
        "decoding",
        f"{Path(name).name} greedy decoding, per token",
        {"numpy": partial(side, "numpy"), "torch": partial(side, "torch:cpu")},
        {"transformers": peer, "transformers, weights aligned": partial(peer, aligned=True)},
        [
            Pair("numpy", "transformers", 0.45),
            Pair("numpy", "transformers, weights aligned"),
            Pair("torch", "transformers", 0.45),
            Pair("torch", "transformers, weights aligned"),
        ],
        rounds=5,
        turn_seconds=None,
        work=Work(bytes=4 * WEIGHTS),
    )


def bfloat16_row(name: str = "distilbert/distilgpt2", timed: int = 24) -> Row:
    return Row(
        "decoding-bfloat16",
        f"{Path(name).name} greedy decoding, per token, bfloat16 weights",
        {"numpy": partial(ours, name, timed, "numpy", ab.bfloat16)},
        {"transformers in float32": partial(with_transformers, name, timed, rounded=True)},
        [Pair("numpy", "transformers in float32", 0.3)],
        rounds=5,
        turn_seconds=None,
        work=Work(bytes=2 * WEIGHTS),
    )
