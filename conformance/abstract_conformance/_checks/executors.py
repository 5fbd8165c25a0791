"""Running the samples on a backend's executors. They may compile, so this runs only on request."""

from __future__ import annotations

from collections.abc import Sequence

import abstract_api as ab
from abstract_conformance._checks.compare import compare
from abstract_conformance._checks.modes import Target
from abstract_conformance._samples.sample import Sample


def in_one_graph(executor: str, samples: Sequence[Sample], target: Target) -> None:
    """Run these samples under `jit` with an executor. One graph for all is compiled only once."""

    def evaluate(inputs: list[list[ab.Tensor]]) -> list[ab.Tensor]:
        return [sample.function(*xs) for sample, xs in zip(samples, inputs, strict=True)]

    with target.host:
        inputs = [[ab.asarray(x, copy=True) for x in s.inputs.values()] for s in samples]
        results = ab.jit(evaluate, executor=executor)(inputs)
    for sample, result in zip(samples, results, strict=True):
        try:
            compare(result, sample, target.host)
        except AssertionError as error:
            raise AssertionError(f"{sample.code}, with executor={executor!r}: {error}") from None
