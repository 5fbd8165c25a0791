"""A transformer that learns to reverse digits, with its weights sharded over the processes.

    torchrun --standalone --nproc-per-node 2 examples/sharded_training.py torch --checkpoint run

It also runs under plain python. Given a checkpoint that exists, it goes on from there, with however
many processes it has now. The lines marked "ranks" are all that one process could do without.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import abstract_api as ab
from abstract_api import distributed, nn

BATCH, LENGTH, WIDTH, LAYERS = 24, 6, 32, 2
OPTIMIZER = ab.optim.adamw(3e-3, eps=1e-4, decays=lambda name, p: p.ndim > 1)


class Reverser(nn.Module):
    def __init__(self, key: ab.Tensor) -> None:
        keys = ab.random.split(key, 3 + LAYERS)
        self.digits = nn.Embedding(10, WIDTH, key=keys[0])
        self.positions = ab.random.normal(keys[1], (LENGTH, WIDTH))
        self.layers = [
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, norm_first=True, key=key)
            for key in keys[3:]
        ]
        self.head = nn.Linear(WIDTH, 10, key=keys[2])

    def __call__(self, digits: ab.Tensor) -> ab.Tensor:
        x = self.digits(digits) + self.positions
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def loss(model: Reverser, digits: ab.Tensor) -> ab.Tensor:
    return nn.cross_entropy(model(digits), digits[:, ::-1])


@ab.jit
def step(model: Reverser, state: Any, digits: ab.Tensor) -> Any:
    value, grads = ab.value_and_grad(loss)(model, digits)
    value = distributed.all_reduce(value, "mean")  # ranks
    return *OPTIMIZER.update(ab.optim.clip_by_global_norm(grads, 1.0), state, model), value


def train(backend: str, steps: int, checkpoint: Path | None) -> None:
    key = ab.random.key(0, device=backend)
    model = distributed.shard_model(lambda: Reverser(key))  # ranks
    state = OPTIMIZER.init(model)
    if checkpoint and (checkpoint / "model.safetensors.index.json").exists():
        model, state = ab.load(checkpoint, like=(model, state))
    report(f"Starting at step {int(state.step)}, on {distributed.world_size()} ranks")

    for number in range(int(state.step), steps):
        digits = np.random.default_rng(number).integers(10, size=(BATCH, LENGTH))
        own = distributed.shard(digits)  # ranks
        model, state, value = step(model, state, ab.asarray(own, device=backend))
        if (number + 1) % 50 == 0 or number + 1 == steps:
            if checkpoint:
                distributed.save(checkpoint, (model, state))  # ranks, in place of ab.save
            report(f"Step {number + 1}: loss {float(value):.6f}")


def report(text: str) -> None:
    if distributed.rank() == 0:  # ranks
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a transformer sharded over processes.")
    parser.add_argument("backend", nargs="?", default="numpy")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER", help="save and resume here")
    arguments = parser.parse_args()
    try:
        distributed.init(timeout=60)  # ranks
        train(arguments.backend, arguments.steps, arguments.checkpoint)
    except ab.errors.Error as error:
        parser.exit(1, f"{type(error).__name__}: {error}\n")


if __name__ == "__main__":
    main()
