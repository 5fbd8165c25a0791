"""Decoding with examples/llama.py and fine-tuning with examples/lora.py, against transformers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import abstract_api as ab
from abstract_api import nn
from harness.examples import example
from harness.processes import fresh, memory
from harness.rows import Contestant, Pair, Results, Row, Work, repeating
from workloads.pretrained.decoding import PROMPT, in_a_bare_loop, per_token

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = 134_515_008
LIMITS = {"float32": (0.4, 4), "bfloat16": (0.25, 2), "int8": (0.2, 1)}
"""For each kind of weights, the limit and the bytes that one takes."""
RANK, RATE, BATCH = 8, 1e-4, (2, 128)


def _model(name: str, device: str, kind: str = "float32") -> Any:
    with ab.context(device):
        model = example("llama").load(name, ab.bfloat16 if kind == "bfloat16" else ab.float32)
    return nn.quantize(model) if kind == "int8" else model


def _peer(name: str, kind: str = "float32") -> Any:
    """It computes in float32 whatever the kind, with its weights rounded as ours are."""
    import transformers

    model = transformers.LlamaForCausalLM.from_pretrained(name, dtype=torch.float32)
    for weight in model.requires_grad_(False).eval().parameters():
        if kind == "bfloat16":
            weight.copy_(weight.bfloat16())
        elif kind == "int8" and weight.ndim == 2:
            scale = weight.abs().amax(1, keepdim=True) / 127
            weight.copy_((weight / scale).round() * scale)
    return model


def decoding(name: str, timed: int, kind: str, device: str) -> Contestant:
    return per_token(partial(example("llama").generate, _model(name, device, kind), PROMPT), timed)


def peer_decoding(name: str, timed: int, kind: str) -> Contestant:
    return in_a_bare_loop(_peer(name, kind), timed)


def _batch(vocabulary: int, shape: tuple[int, int]) -> tuple[Any, Any]:
    tokens = np.random.default_rng(0).integers(vocabulary, size=(shape[0], shape[1] + 1))
    return tokens[:, :-1].copy(), tokens[:, 1:].copy()


def _first_factor(name: str, width: int) -> Any:
    return (
        np.random.default_rng(list(name.encode())).normal(0, width**-0.5, (RANK, width)).astype("f")
    )


def _losses(step: Callable[[], float]) -> Contestant:
    losses: list[float] = []
    return repeating(lambda: losses.append(step()), lambda _: {"losses": losses[:3]})


def tuning(name: str, shape: tuple[int, int], device: str) -> Contestant:
    lora, model = example("lora"), _model(name, device)
    trainer = lora.Trainer(lora.with_lora(model, RANK, ab.random.key(0, device)), RATE)
    for path, x in trainer.adapters.items():
        if path.endswith("lora_A"):
            trainer.adapters[path] = ab.asarray(_first_factor(path, x.shape[1]), device=device)
    return _losses(partial(trainer.step, *_batch(model.config.vocab_size, shape)))


def peer_tuning(name: str, shape: tuple[int, int]) -> Contestant:
    model, factors = _peer(name), list[torch.Tensor]()
    for path, layer in model.model.named_modules():
        if path.endswith(("q_proj", "v_proj")):
            a = torch.from_numpy(_first_factor(f"{path}.lora_A", layer.in_features))
            b = torch.zeros(layer.out_features, RANK)
            factors += a.requires_grad_(), b.requires_grad_()
            layer.register_forward_hook(lambda _, x, y, a=a, b=b: y + (x[0] @ a.T * 2) @ b.T)
    optimizer = torch.optim.AdamW(factors, RATE, fused=True)
    tokens, labels = map(torch.from_numpy, _batch(model.config.vocab_size, shape))

    def step() -> float:
        optimizer.zero_grad()
        loss: Any = torch.nn.functional.cross_entropy(
            model(tokens, use_cache=False).logits.flatten(0, 1), labels.flatten()
        )
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return _losses(step)


def peak_memory(entry: Callable[[], Contestant]) -> tuple[float, Results]:
    """Over loading the model and three steps. Both sides have imported the same libraries."""
    import transformers.models.llama.modeling_llama  # noqa: F401

    before = memory("VmRSS")
    contestant = entry()
    contestant.measure(3)
    return memory("VmHWM") - before, contestant.results()


def rows(name: str = MODEL, timed: int = 24, shape: tuple[int, int] = BATCH) -> list[Row]:
    devices, title = (
        {"numpy": "numpy", "torch": "torch:cpu"},
        Path(name).name.removesuffix("-Instruct"),
    )
    found = [
        Row(
            f"llama-{kind}",
            f"{title} decoding, per token, {kind} weights",
            {
                side: partial(decoding, name, timed, kind, device)
                for side, device in devices.items()
            },
            {"transformers in float32": partial(peer_decoding, name, timed, kind)},
            [Pair(side, "transformers in float32", limit) for side in devices],
            rounds=5,
            turn_seconds=None,
            work=Work(bytes=size * WEIGHTS),
        )
        for kind, (limit, size) in LIMITS.items()
    ]
    ours = {side: partial(tuning, name, shape, device) for side, device in devices.items()}
    peer, pairs = partial(peer_tuning, name, shape), [Pair(side, "torch eager", 1) for side in ours]
    title = f"{title} LoRA step, rank {RANK}, {shape[0]} x {shape[1]} tokens"
    work = Work(flops=4 * WEIGHTS * shape[0] * shape[1])
    return [
        *found,
        Row("lora", title, ours, {"torch eager": peer}, pairs, rounds=5, work=work),
        Row(
            "lora-memory",
            "Peak memory of the LoRA step",
            {side: partial(fresh, partial(peak_memory, entry)) for side, entry in ours.items()},
            {"torch eager": partial(fresh, partial(peak_memory, peer))},
            pairs,
            rounds=1,
            turn_seconds=None,
            unit="bytes",
        ),
    ]
