"""The digit classifier of digits.py, trained by any number of processes.

    torchrun --standalone --nproc-per-node 2 examples/data_parallel.py torch --checkpoint run

It also runs under plain python. Given a checkpoint that exists, it goes on from there, with however
many processes it has now. The lines marked "ranks" are all that one process could do without.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import abstract_api as ab
from abstract_api import distributed
from digits import Params, initial_params, load_data, loss, predict

BATCH = 48
"""The batch size of all ranks together. It divides among 1, 2, 3, 4, 6 or 8."""
OPTIMIZER = ab.optim.sgd(0.05, momentum=0.9)


@ab.jit
def step(params: Params, state: Any, images: ab.Tensor, labels: ab.Tensor) -> Any:
    value, grads = ab.value_and_grad(loss)(params, images, labels)
    value, grads = distributed.average_gradients((value, grads))  # ranks
    return *OPTIMIZER.update(grads, state, params), value


def batch_at(number: int, images: Any, labels: Any) -> tuple[Any, Any]:
    """The batch of a step. It follows from the number alone, so a resumed run sees the same."""
    epoch, position = divmod(number, len(labels) // BATCH)
    order = np.random.default_rng(epoch).permutation(len(labels))
    rows = order[position * BATCH : (position + 1) * BATCH]
    return images[rows], labels[rows]


def train(backend: str, steps: int, checkpoint: Path | None, save_every: int) -> None:
    training, held_out = load_data()
    params = ab.to_device(initial_params(), backend)
    state = OPTIMIZER.init(params)
    if checkpoint and (checkpoint / "model.safetensors").exists():
        params, state = ab.load(checkpoint, like=(params, state))
    report(f"Starting at step {int(state.step)}, on {distributed.world_size()} ranks")

    for number in range(int(state.step), steps):
        batch = distributed.shard(batch_at(number, *training))  # ranks
        params, state, value = step(params, state, *ab.to_device(batch, backend))
        if (number + 1) % save_every == 0 or number + 1 == steps:
            if checkpoint:
                distributed.save(checkpoint, (params, state))  # ranks, in place of ab.save
            report(f"Step {number + 1}: loss {float(value):.6f}")

    images, labels = ab.to_device(held_out, backend)
    guesses = ab.argmax(predict(params, images), axis=1)
    report(f"Held-out accuracy: {float(ab.mean(guesses == labels)):.1%}")


def report(text: str) -> None:
    if distributed.rank() == 0:  # ranks
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a digit classifier on several processes.")
    parser.add_argument("backend", nargs="?", default="numpy")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER", help="save and resume here")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--timeout", type=float, default=60, help="seconds to wait for a rank")
    arguments = parser.parse_args()
    if arguments.save_every < 1:
        parser.error("--save-every must be 1 or more")
    try:
        distributed.init(timeout=arguments.timeout)  # ranks
        train(arguments.backend, arguments.steps, arguments.checkpoint, arguments.save_every)
    except ab.errors.Error as error:
        parser.exit(1, f"{type(error).__name__}: {error}\n")


if __name__ == "__main__":
    main()
