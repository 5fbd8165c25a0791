"""A gradient for each training image at once, and with it the images that the model finds hardest.

`vmap(grad(loss))` takes the place of a loop over the images. The model is that of digits.py.
"""

from __future__ import annotations

import argparse
import sys
from typing import Any

from rich.console import Console
from rich.table import Table

import abstract_api as ab
from digits import BATCH, Params, initial_params, load_data, loss, step


def loss_of_one(params: Params, image: ab.Tensor, label: ab.Tensor) -> ab.Tensor:
    return loss(params, image[None], label[None])


# The parameters are shared, and each image and label is a lane.
per_sample_gradients = ab.jit(ab.vmap(ab.grad(loss_of_one), in_axes=(None, 0, 0)))


def norm(gradient: Params) -> Any:
    return ab.sqrt(sum(ab.sum(g * g) for g in ab.tree.leaves(gradient)))


def main() -> int:
    parser = argparse.ArgumentParser(description="Find the digits with the largest gradients.")
    parser.add_argument("backend", nargs="?", default="numpy")
    try:
        device = ab.context(parser.parse_args().backend)
    except ab.errors.BackendError as error:
        parser.error(str(error))

    params, (images, labels) = ab.to_device((initial_params(), load_data()[0]), device)
    update = ab.jit(step)
    for i in [*range(0, len(labels), BATCH)] * 5:
        params, _ = update(params, images[i : i + BATCH], labels[i : i + BATCH])

    gradients = per_sample_gradients(params, images, labels)
    norms = ab.vmap(norm)(gradients)
    table = Table("image", "label", "norm of its gradient")
    for i in ab.top_k(norms, 5).indices.tolist():
        table.add_row(str(i), str(labels[i].item()), f"{norms[i]:.2f}")
    Console().print(table)

    whole = ab.grad(loss)(params, images, labels)
    gaps = ab.tree.map(lambda each, g: ab.mean(each, axis=0) - g, gradients, whole)
    gap = float(norm(gaps) / norm(whole))
    print(f"The mean of {len(labels)} gradients is that of the batch to {gap:.1e}, relative.")
    return 0 if gap <= 1e-4 else 1


if __name__ == "__main__":
    sys.exit(main())
