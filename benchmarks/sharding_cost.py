"""The table of docs/guide/sharding.md's cost model. It is calculated, and nothing is measured."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

FLOPS = 400e12
"""What a GPU sustains in bfloat16, in a second."""
TOKENS = 8192
"""On each GPU, in a step."""
GPUS_IN_MACHINE = 8
INSIDE, BETWEEN = 300e9, 100e9
"""The bytes that a ring moves in a second, inside a machine and between machines."""
LATENCY = 5e-6
COLLECTIVES = 8
"""For a block: its seven matrices go alone, and its norms in a bucket."""


class Model(NamedTuple):
    name: str
    parameters: float
    blocks: int


MODELS = Model("7B", 7e9, 32), Model("70B", 70e9, 80)


def memory(model: Model, gpus: int) -> float:
    """Slices of float32 weights, gradients and Adam's slots and of bfloat16 weights; and blocks."""
    return 18 * model.parameters / gpus + 12 * model.parameters / model.blocks


def computing(model: Model) -> float:
    return 6 * model.parameters * TOKENS / FLOPS


def communicating(model: Model, gpus: int) -> float:
    """Two gathers in bfloat16, and a reduction in float32."""
    bandwidth = INSIDE if gpus <= GPUS_IN_MACHINE else BETWEEN
    messages = 3 * COLLECTIVES * model.blocks * gpus
    return (2 + 2 + 4) * model.parameters * (gpus - 1) / gpus / bandwidth + messages * LATENCY


def table() -> Iterator[str]:
    yield "| Model | GPUs | Memory, GB | Computing, s | Communicating, s | Step, s |"
    yield "|---|---|---|---|---|---|"
    for model in MODELS:
        for gpus in 8, 32, 128, 512:
            work, talk = computing(model), communicating(model, gpus)
            yield (
                f"| {model.name} | {gpus} | {memory(model, gpus) / 1e9:.1f} | {work:.2f} | "
                f"{talk:.2f} | {max(work, talk):.1f} to {work + talk:.1f} |"
            )


if __name__ == "__main__":
    print("\n".join(table()))
