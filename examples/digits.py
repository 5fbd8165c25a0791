"""One classifier, written once, trained on handwritten digits in four ways.

The data is scikit-learn's copy of the UCI "Optical Recognition of Handwritten Digits" set, by
E. Alpaydin and C. Kaynak.
"""

from __future__ import annotations

import argparse
import itertools
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import track
from rich.table import Table
from sklearn.datasets import load_digits

import abstract_api as ab

Params = list[dict[str, ab.Tensor]]
WIDTHS = (64, 128, 10)
BATCH, LEARNING_RATE, HELD_OUT = 32, 0.2, 357


# The model. Nothing in it names a backend.


def predict(params: Params, images: ab.Tensor) -> ab.Tensor:
    x = images
    for layer in params[:-1]:
        x = ab.tanh(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def loss(params: Params, images: ab.Tensor, labels: ab.Tensor) -> ab.Tensor:
    logits = predict(params, images)
    correct = ab.take_along_axis(logits, labels[:, None], axis=1)[:, 0]
    return ab.mean(ab.logsumexp(logits, axis=1) - correct)


def step(params: Params, images: ab.Tensor, labels: ab.Tensor) -> tuple[Params, ab.Tensor]:
    value, grads = ab.value_and_grad(loss)(params, images, labels)
    return ab.tree.map(lambda p, g: p - LEARNING_RATE * g, params, grads), value


# Training it.


def initial_params() -> Any:
    random = np.random.default_rng(0)
    return [
        {"w": random.normal(0, m**-0.5, (m, n)).astype("float32"), "b": np.zeros(n, "float32")}
        for m, n in itertools.pairwise(WIDTHS)
    ]


def load_data() -> Any:
    """Images and labels for training, and those held out."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.data[order] / 16).astype("float32"), digits.target[order]
    return (images[HELD_OUT:], labels[HELD_OUT:]), (images[:HELD_OUT], labels[:HELD_OUT])


class Run(NamedTuple):
    losses: list[float]
    accuracy: float
    seconds: float


def train(backend: str, traced: bool, epochs: Iterable[int]) -> Run:
    params, (training, held_out) = ab.to_device((initial_params(), load_data()), backend)
    images, labels = training
    update: Callable[..., tuple[Params, ab.Tensor]] = ab.jit(step) if traced else step
    losses = []
    started = time.perf_counter()
    for _ in epochs:
        for i in range(0, len(labels), BATCH):
            params, value = update(params, images[i : i + BATCH], labels[i : i + BATCH])
            losses.append(float(value))
    seconds = time.perf_counter() - started
    guesses = ab.argmax(predict(params, held_out[0]), axis=1)
    return Run(losses, float(ab.mean(guesses == held_out[1])), seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description="Train one digit classifier on each backend.")
    parser.add_argument("backends", nargs="*", default=["numpy", "torch"])
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be 1 or more")
    try:
        names = [ab.context(name).name for name in arguments.backends]
    except ab.errors.BackendError as error:
        parser.error(str(error))

    runs = {}
    for mode, name in itertools.product(["eager", "traced"], names):
        epochs = track(range(arguments.epochs), f"{name:>12} {mode:<6}")
        runs[name, mode] = train(name, mode == "traced", epochs)

    table = Table("backend", "mode", "last loss", "held-out accuracy", "time")
    for (name, mode), run in runs.items():
        table.add_row(
            name, mode, f"{run.losses[-1]:.5f}", f"{run.accuracy:.1%}", f"{run.seconds:.2f} s"
        )
    Console().print(table)
    first = np.array([run.losses[:20] for run in runs.values()])
    spread = (np.ptp(first, axis=0) / first.min(axis=0)).max()
    print(f"The first 20 losses agree to {spread:.1e}, relative.")
    return 0 if spread <= 1e-5 else 1


if __name__ == "__main__":
    sys.exit(main())
