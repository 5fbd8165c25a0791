"""Samples at the sizes where kernels change algorithm. Each is built for one run, and not kept."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.sample import PRELUDE, Sample


@dataclass(frozen=True, eq=False, kw_only=True)
class LargeSample(Sample):
    """A case with large inputs. `reference` holds an array for each result of `code`."""

    cancels: bool = False
    """Whether terms cancel, so that the tolerance is taken at a result's largest element."""
    origin: str = ""
    """The arguments for which `large_inputs` gives its inputs."""

    def snippet(self, backend: str) -> str:
        lines = [
            PRELUDE,
            f"from {__name__} import large_inputs",
            f"with ab.context({backend!r}):",
            f"    [{', '.join(self.inputs)}] = map(ab.asarray, large_inputs({self.origin}))",
            f"    print({self.code})",
        ]
        return "\n".join(lines)


def case(
    code: str, inputs: Mapping[str, HostArray], expected: Any, dtype: DType, **options: Any
) -> LargeSample:
    """A sample that must give `expected`, an array or a tuple of them, rounded to `dtype`."""
    results = expected if isinstance(expected, tuple) else (expected,)
    reference = tuple(np.asarray(x).astype(dtype.numpy) for x in results)
    # Where there is rounding, the order of the terms decides the sign of a zero.
    options.setdefault("signed_zeros", not options.get("ulps"))
    return LargeSample(code, inputs, reference, dtype, **options)


Generator = Callable[[DType], Iterable[LargeSample]]
LARGE_GENERATORS: dict[tuple[str, DType], list[Generator]] = {}


def large_samples(subject: str, *dtypes: DType) -> Callable[[Generator], Generator]:
    """A decorator that registers a source of large samples for a subject that has small ones."""

    def register(generator: Generator) -> Generator:
        for dtype in dtypes:
            LARGE_GENERATORS.setdefault((subject, dtype), []).append(generator)
        return generator

    return register


def large_dtypes_of(subject: str) -> list[DType]:
    """The dtypes for which a subject has large samples."""
    return [dtype for dtype in dt.in_order(dt.ALL_DTYPES) if (subject, dtype) in LARGE_GENERATORS]


def large_samples_of(subject: str, dtype: DType) -> Iterator[LargeSample]:
    """Build the large samples of a subject for one dtype."""
    found = (s for generate in LARGE_GENERATORS[subject, dtype] for s in generate(dtype))
    for position, sample in enumerate(found):
        yield replace(sample, origin=f"{subject!r}, ab.{dtype}, {position}")


def large_inputs(subject: str, dtype: DType, position: int) -> list[HostArray]:
    """The inputs of one sample, for the program that reproduces a failure."""
    sample = next(itertools.islice(large_samples_of(subject, dtype), position, None))
    return list(sample.inputs.values())
