"""Programs that reach a backend's `fusions` and `pairings`, which no single op does.

They are made from the ops' own samples, so a backend may combine any ops. Each must give under
`jit` what it gives op by op, where the kernels are held to exact values by the other checks.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np

import abstract_api as ab
from abstract_api.backend import DType, dtypes as dt
from abstract_conformance import _modes
from abstract_conformance._chained import chained
from abstract_conformance._inputs import ordinary, unless_half
from abstract_conformance._samples import Sample, returning, traceable_samples

PREFIXES = "fusion_of_", "pairing_of_"
"""How the names of these checks begin."""


@dataclass(frozen=True)
class Hook:
    """The fusion of `op` with `second`, or else the pairing of `op`."""

    op: str
    second: str | None = None

    @property
    def name(self) -> str:
        return f"fusion_of_{self.op}_and_{self.second}" if self.second else f"pairing_of_{self.op}"

    @property
    def ops(self) -> tuple[str, str]:
        return self.op, self.second or f"{self.op}_backward"

    @property
    def rule(self) -> str:
        """When the compiler asks it."""
        both = "the backend has its own kernels for {} and {}".format(*self.ops)
        if self.second:
            return f"{both}, and the first has one result and cannot raise"
        return f"{both}, and the second takes a gradient and then the inputs of the first"

    def on(self, host: ab.ImmediateContext) -> _modes.Function:
        """The backend's function."""
        return host.fusions[self.ops] if self.second else host.pairings[self.op]

    def programs(self, dtype: DType) -> list[Sample]:
        """Those that may reach it."""
        found = chained(*self.ops, dtype) if self.second else _paired(self.op, dtype)
        return list(map(_jitted, found))

    @contextmanager
    def watched(self, host: ab.ImmediateContext) -> Iterator[list[object]]:
        """Gathers its answers, since a check that reached no kernel has shown nothing."""
        table, key = ("fusions", self.ops) if self.second else ("pairings", self.op)
        function, answers = self.on(host), []

        def watching(*arguments: object) -> object:
            answers.append(answer := function(*arguments))
            return answer

        with mock.patch.object(host, table, {**getattr(host, table), key: watching}):
            yield answers


def hooks_of(host: ab.ImmediateContext) -> list[Hook]:
    """Its fusions and its pairings."""
    return [*itertools.starmap(Hook, host.fusions), *map(Hook, host.pairings)]


def _paired(op: str, dtype: DType) -> list[Sample]:
    """Programs that need both the result of `op` and its gradients."""
    programs = []
    for sample in traceable_samples(op, dtype):
        varied = [n for n, x in sample.inputs.items() if dt.as_dtype(x.dtype) in dt.FLOATING]
        if varied and sample.dtype in dt.FLOATING:
            code = f"with_gradients(lambda {', '.join(varied)}: {sample.code}, {', '.join(varied)})"
            imports = f"{sample.imports}\nfrom {__name__} import with_gradients".strip()
            programs.append(replace(sample, code=code, imports=imports, signed_zeros=False))
    return programs


def with_gradients(f: _modes.Function, *inputs: ab.Tensor) -> ab.Tensor:
    """The result of `f` and two sets of its gradients, in one vector. What is saved serves both."""
    y, pull = ab.vjp(f, *inputs)
    weights = [ab.asarray(ordinary(y.shape, y.dtype, seed), copy=True) for seed in (1, 2)]
    gradients = [gradient for w in weights for gradient in pull(w)]
    # Which elements of a gradient a NaN reaches is up to the kernel. That it reaches one is not.
    is_finite = ab.all(ab.isfinite(y))
    gradients = [ab.where(is_finite | ab.all(ab.isfinite(g)), g, ab.nan) for g in gradients]
    return ab.concat([ab.astype(part, y.dtype) for part in (y, *gradients)], axis=None)


def as_op_by_op(target: _modes.Target, sample: Sample) -> None:
    """Compiled, on contiguous, strided and reversed inputs."""
    try:
        with ab.disable_jit(), target.host:
            result = sample.function(*(ab.asarray(x, copy=True) for x in sample.inputs.values()))
    except ab.errors.IndexingError as error:
        _modes.eager(target, replace(sample, reference=type(error)))
        return
    expected = np.array(result)
    sizes = np.abs(expected.astype(np.complex128))
    held = replace(
        sample,
        reference=returning(expected),
        dtype=result.dtype,
        # Either side may be off by the ops' tolerances, and one is spared a rounding between them.
        ulps=2 * sample.ulps + unless_half(result.dtype, 2),
        scale=float(sizes.max(initial=sample.scale, where=np.isfinite(sizes))),
    )
    _modes.eager(target, held)


def _jitted(sample: Sample) -> Sample:
    names = ", ".join(sample.inputs)
    code = f"ab.jit(lambda {names}: {sample.code})({names})"
    return replace(sample, code=code, reference=None, fresh=False)
