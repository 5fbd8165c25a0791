"""The transformer's step with its parameters sharded over processes, by gloo on loopback.

The step is timed beside torch's FSDP2, and a rank's peak memory beside that of one process.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import abstract_api as ab
from abstract_api import distributed
from harness.processes import fresh, memory, probing
from harness.ranks import on_ranks
from harness.rows import Contestant, Pair, Results, Row, repeating
from workloads.training import steps, transformer
from workloads.training.transformer import BETA1, BETA2, DECAY, EPS, RATE, Size, Transformer
from workloads.training.weights import TOLERANCE, initial, outcome, shapes_of

PEER = "FSDP2"
TIMED = Size(batch=8, length=128, width=256, heads=4, layers=4, vocabulary=1024)
HEAVY = Size(batch=4, length=8, width=512, heads=8, layers=16, vocabulary=1024)
"""51 million parameters and few tokens, so that the memory is that of the model and its state."""
ADAMW = ab.optim.adamw(RATE, betas=(BETA1, BETA2), eps=EPS, weight_decay=DECAY)


def share(size: Size) -> list[Any]:
    return list(distributed.shard(transformer.data(size)))


def stepping(model: Any, size: Size, parameters: Callable[[Any], Any]) -> Contestant:
    def loss(model: Any, tokens: ab.Tensor, labels: ab.Tensor) -> ab.Tensor:
        return ab.nn.cross_entropy(model(tokens), labels)

    def step(progress: Any, *batch: ab.Tensor) -> tuple[Any, ab.Tensor]:
        value, grads = ab.value_and_grad(loss)(progress[0], *batch)
        return ADAMW.update(grads, progress[1], progress[0]), value

    batch = ab.to_device(share(size), "torch:cpu")
    compiled = ab.jit(step, donate_argnums=0)
    return steps.stepping(compiled, (model, ADAMW.init(model)), batch, parameters)


def ours(size: Size) -> Contestant:
    shapes = shapes_of(partial(Transformer, size))
    weights = {name: initial(name, x.shape) for name, x in shapes.named_parameters().items()}
    model = distributed.shard_model(shapes.replace(ab.to_device(weights, "torch:cpu")))
    return stepping(model, size, lambda own: distributed.gather_model(own[0]).named_parameters())


def with_fsdp(size: Size) -> Contestant:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = (
        transformer.TorchTransformer(size),
        init_device_mesh("cpu", (dist.get_world_size(),)),
    )
    for name, parameter in model.named_parameters():
        parameter.detach().copy_(torch.from_numpy(initial(name, tuple(parameter.shape))))
    for module in *model.blocks, model:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, (BETA1, BETA2), EPS, DECAY)
    # The logits are a view, which FSDP2 warns of in case it is written to.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    tokens, labels = map(torch.tensor, share(size))

    def step() -> Any:
        optimizer.zero_grad(set_to_none=True)
        value = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
        value.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        return value

    def results(value: torch.Tensor) -> Results:
        whole = {name: p.full_tensor().numpy() for name, p in model.state_dict().items()}
        return outcome(value.item(), whole)

    return repeating(step, results)


def peak(size: Size, build: Callable[[Any], Any]) -> tuple[float, Results]:
    """How far making the model and training it raise the peak RSS, and the mean of the losses."""

    def trained(size: Size) -> Any:
        model = build(lambda: Transformer(size, ab.random.key(0, device="torch:cpu")))
        contestant = stepping(model, size, lambda _: {})
        del model
        contestant.measure(3)
        return np.float32(contestant.results()["loss"])

    trained(transformer.TINY._replace(batch=size.batch))  # A tiny model loads the code first.
    before = memory("VmRSS")
    value = trained(size)
    return memory("VmHWM") - before, {"loss": float(distributed.all_reduce(value, "mean"))}


def rank_peak(size: Size) -> Contestant:
    return probing(partial(peak, size, distributed.shard_model))


def highest_peak(size: Size) -> tuple[float, Results]:
    ranks = on_ranks(partial(rank_peak, size), 4)
    return ranks.measure(1), {"loss": ranks.results()["loss on rank 0"]}


def whole_peak(size: Size) -> tuple[float, Results]:
    return peak(size, lambda make: make())


def rows(timed: Size = TIMED, heavy: Size = HEAVY) -> Iterator[Row]:
    yield Row(
        "sharded-step",
        f"Transformer step sharded over 2 processes, {timed}, jit",
        {"torch": partial(on_ranks, partial(ours, timed), 2)},
        {PEER: partial(on_ranks, partial(with_fsdp, timed), 2)},
        [Pair("torch", PEER, 1.1)],
        TOLERANCE,
        turn_seconds=0.5,
    )
    yield Row(
        "sharded-memory",
        f"Peak memory of each of 4 processes that share a transformer, {heavy}",
        {"torch": partial(probing, partial(highest_peak, heavy))},
        {"one process": partial(fresh, partial(whole_peak, heavy))},
        [Pair("torch", "one process", 0.4)],
        1e-4,
        rounds=3,
        turn_seconds=None,
        unit="bytes",
    )
