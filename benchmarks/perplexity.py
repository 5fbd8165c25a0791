"""What quantising costs examples/llama.py in perplexity, on Python's own language reference."""

from __future__ import annotations

import math
from pydoc_data.topics import topics

import numpy as np

import abstract_api as ab
from abstract_api import Tensor, nn
from harness.examples import example

ROWS, LENGTH = 8, 256


def main() -> None:
    llama = example("llama")
    model, chat = llama.load(llama.DEFAULT_MODEL), example("chat").Chat(llama.DEFAULT_MODEL)
    tokens = chat.tokenizer.encode(topics["execmodel"] + topics["objects"] + topics["types"]).ids
    rows = ab.asarray(np.reshape(tokens[: ROWS * (LENGTH + 1)], (ROWS, 1, LENGTH + 1)))

    @ab.jit
    def loss(model: nn.Module, row: Tensor) -> Tensor:
        return nn.cross_entropy(model(row[:, :-1]), row[:, 1:])  # type: ignore[operator]

    versions = {
        "float32": model,
        "bfloat16": model.astype(ab.bfloat16),
        "int8": nn.quantize(model),
        "4 bits": nn.quantize(model, 4),
    }
    print("| Weights | MB | Perplexity |\n|---|--:|--:|")
    for name, version in versions.items():
        size = sum(x.nbytes for x in ab.tree.leaves(version))
        mean = sum(float(loss(version, row)) for row in rows) / ROWS
        print(f"| {name} | {size / 1e6:.0f} | {math.exp(mean):.2f} |")


if __name__ == "__main__":
    main()
