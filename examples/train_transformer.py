"""A small transformer learns to sort digits, with the same loss curve on every backend.

It trains on each backend from one seed. A third run stops halfway on the first backend, and resumes
from its checkpoint on the second.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from rich.progress import track

import abstract_api as ab
from abstract_api import nn, optim, random

DIGITS, LENGTH, BATCH = 10, 8, 32
WIDTH, HEADS, DEPTH, DROPOUT = 32, 4, 2, 0.1
COMPARED, TOLERANCE = 20, 1e-4


class Block(nn.Module):
    def __init__(self, key: ab.Tensor) -> None:
        keys = random.split(key, 3)
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.attention = nn.MultiHeadAttention(WIDTH, HEADS, key=keys[0])
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, key=keys[1])
        self.down = nn.Linear(4 * WIDTH, WIDTH, key=keys[2])
        self.dropout = nn.Dropout(DROPOUT)

    def __call__(self, x: ab.Tensor, key: ab.Tensor) -> ab.Tensor:
        first, second = random.split(key)
        x = x + self.dropout(self.attention(self.attention_norm(x)), key=first)
        return x + self.dropout(self.down(nn.gelu(self.up(self.mlp_norm(x)))), key=second)


class Transformer(nn.Module):
    def __init__(self, key: ab.Tensor) -> None:
        keys = random.split(key, 3 + DEPTH)
        self.tokens = nn.Embedding(DIGITS, WIDTH, key=keys[0])
        self.positions = nn.Embedding(LENGTH, WIDTH, key=keys[1])
        self.blocks = tuple(Block(key) for key in keys[3:])
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, DIGITS, key=keys[2])

    def __call__(self, digits: ab.Tensor, key: ab.Tensor) -> ab.Tensor:
        x = self.tokens(digits) + self.positions(ab.arange(LENGTH))
        for i, block in enumerate(self.blocks):
            x = block(x, random.fold_in(key, i))
        return self.head(self.norm(x))


def loss(model: Transformer, key: ab.Tensor) -> ab.Tensor:
    for_data, for_dropout = random.split(key)
    digits = random.randint(for_data, (BATCH, LENGTH), 0, DIGITS, ab.int32)
    return nn.cross_entropy(model(digits, for_dropout), ab.sort(digits))


optimizer = optim.adamw(
    optim.warmup_schedule(optim.cosine_schedule(5e-3, 5e-4, 280), 20),
    weight_decay=0.1,
    decays=lambda name, p: p.ndim > 1,
)
Progress = tuple[Transformer, optim.State]


@ab.jit
def step(model: Transformer, state: optim.State) -> tuple[Progress, ab.Tensor]:
    # The batch and the dropout follow from the step count, so a checkpoint needs no key.
    value, grads = ab.value_and_grad(loss)(model, random.fold_in(random.key(1), state.step))
    return optimizer.update(optim.clip_by_global_norm(grads, 1.0), state, model), value


def start(backend: str) -> Progress:
    with ab.context(backend):
        model = Transformer(random.key(0))
        return model, optimizer.init(model)


def train(progress: Progress, steps: int, label: str) -> tuple[Progress, list[float]]:
    losses = []
    for _ in track(range(steps), f"{label:<24}"):
        progress, value = step(*progress)
        losses.append(float(value))
    return progress, losses


def stop_and_resume(first: str, second: str, steps: int) -> list[float]:
    progress, before = train(start(first), steps // 2, f"{first}, to be stopped")
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder) / "halfway.safetensors"
        ab.save(checkpoint, progress)
        progress = ab.load(checkpoint, like=start(second), device=second)
        return before + train(progress, steps - steps // 2, f"resumed on {second}")[1]


def plot(curves: dict[str, list[float]], stop: int, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="cross-entropy", title="Sorting digits")
    # The curves coincide, so each is drawn thinner than the one beneath it.
    for (label, losses), width in zip(curves.items(), (5, 2.5, 0.8), strict=False):
        axes.plot(losses, label=label, linewidth=width)
    axes.axvline(stop, color="grey", linestyle=":", label="checkpoint")
    axes.legend()
    figure.savefig(path, dpi=150)


def main() -> int:
    parser = argparse.ArgumentParser(description="Train one transformer on two backends.")
    parser.add_argument("--backends", nargs=2, default=["numpy", "torch"], metavar="NAME")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", type=Path, default=Path("transformer_loss.png"))
    arguments = parser.parse_args()
    steps, stop = arguments.steps, arguments.steps // 2
    if steps < 2 * COMPARED:
        parser.error(f"--steps must be {2 * COMPARED} or more")
    if not arguments.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {arguments.plot.parent}")
    try:
        first, second = (ab.context(name).name for name in arguments.backends)
    except ab.errors.BackendError as error:
        parser.error(str(error))

    one, other = (train(start(name), steps, name)[1] for name in (first, second))
    resumed = stop_and_resume(first, second, steps)
    plot({first: one, second: other, f"{first}, then {second}": resumed}, stop, arguments.plot)

    apart = np.abs(np.subtract(one, other))[:COMPARED].max()
    drift = np.abs(np.subtract(one, resumed))[stop:][:COMPARED].max()
    print(f"The loss fell from {one[0]:.3f} to {one[-1]:.3f}. The plot is in {arguments.plot}.")
    print(f"The first {COMPARED} losses on {first} and {second} agree to {apart:.1e}.")
    print(f"The {COMPARED} after resuming on {second} agree with {first}'s own to {drift:.1e}.")
    return 0 if apart <= TOLERANCE and drift <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
