"""Programs that reach a backend's `fusions` and `pairings`, which no single op does.

They are made from the ops' own samples, so a backend may combine any ops. Each must give under
`jit` what it gives op by op, where the kernels are held to exact values by the other checks.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np

import abstract_api as ab
from abstract_api.backend import OPS, DType, HostArray, dtypes as dt
from abstract_conformance import _modes
from abstract_conformance._inputs import ordinary, unless_half
from abstract_conformance._samples import GENERATORS, Sample, returning, samples_of

_MOST_PROGRAMS = 200
_Inputs = Mapping[str, HostArray]


@dataclass(frozen=True)
class Hook:
    """The fusion of `op` with `second`, or else the pairing of `op`."""

    op: str
    second: str | None = None

    @property
    def name(self) -> str:
        return f"fusion_of_{self.op}_and_{self.second}" if self.second else f"pairing_of_{self.op}"

    def programs(self, dtype: DType) -> list[Sample]:
        """Those that may reach it."""
        return _fused(self.op, self.second, dtype) if self.second else _paired(self.op, dtype)

    @contextmanager
    def watched(self, host: ab.ImmediateContext) -> Iterator[list[object]]:
        """Gathers the kernels that it gives, since a check that reached none has shown nothing."""
        table, key = ("fusions", (self.op, self.second)) if self.second else ("pairings", self.op)
        hooks, kernels = getattr(host, table), []

        def watching(*arguments: object) -> object:
            if (found := hooks[key](*arguments)) is not None:
                kernels.append(found)
            return found

        with mock.patch.object(host, table, {**hooks, key: watching}):
            yield kernels


def hooks_of(host: ab.ImmediateContext) -> list[Hook]:
    """Its fusions and its pairings."""
    return [*itertools.starmap(Hook, host.fusions), *map(Hook, host.pairings)]


def _fused(first: str, second: str, dtype: DType) -> list[Sample]:
    """Programs in which the result of `first` is an input of `second`."""
    distinct = {
        (program.code, *(x.shape for x in program.inputs.values()), id(inner)): program
        for inner in _valid(first, dtype)
        for outer in _valid(second, dtype)
        for program in _chains(inner, outer, OPS[first].elementwise, OPS[second].elementwise)
    }
    drawn = random.Random(0).sample(list(distinct.values()), len(distinct))
    return list(itertools.islice(filter(_is_valid, drawn), _MOST_PROGRAMS))


def _paired(op: str, dtype: DType) -> list[Sample]:
    """Programs that need both the result of `op` and its gradients."""
    programs = []
    for sample in _valid(op, dtype):
        varied = [n for n, x in sample.inputs.items() if dt.as_dtype(x.dtype) in dt.FLOATING]
        if varied and sample.dtype in dt.FLOATING:
            code = f"with_gradients(lambda {', '.join(varied)}: {sample.code}, {', '.join(varied)})"
            imports = f"{sample.imports}\nfrom {__name__} import with_gradients".strip()
            programs.append(_jitted(replace(sample, code=code, imports=imports)))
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
        signed_zeros=False,
    )
    _modes.eager(target, held)


def _valid(op: str, dtype: DType) -> list[Sample]:
    found = samples_of(op, dtype) if op in GENERATORS and op in OPS else []
    return [sample for sample in found if sample.traceable and not sample.raises]


def _chains(inner: Sample, outer: Sample, stretches: bool, broadcasts: bool) -> Iterator[Sample]:
    """`inner` in the place of each input of `outer`. An elementwise op takes the other's shapes."""
    for name, replaced in outer.inputs.items():
        if dt.as_dtype(replaced.dtype) is not inner.dtype:
            continue
        own, shape = inner.inputs, inner.expected.shape
        if stretches and not broadcasts:
            own, shape = _resized(own, replaced.shape), replaced.shape
        others = {f"{n}2": x for n, x in outer.inputs.items() if n != name}
        arguments = ", ".join(inner.code if n == name else f"{n}2" for n in outer.inputs)
        chain = replace(
            outer,
            code=f"(lambda {', '.join(outer.inputs)}: {outer.code})({arguments})",
            ulps=inner.ulps + outer.ulps,
            scale=max(inner.scale, outer.scale),
            needs=inner.needs or outer.needs,
            imports=f"{inner.imports}\n{outer.imports}".strip(),
        )
        choices = [_resized(others, s) for s in _beside(shape)] if broadcasts else [others]
        for chosen in choices:
            yield _jitted(replace(chain, inputs={**own, **chosen}))


def _beside(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Shapes that broadcast with this one: a scalar, itself, a larger one and each axis alone."""
    alone = [(size, *[1] * (len(shape) - 1 - axis)) for axis, size in enumerate(shape)]
    return [(), shape, (2, *shape), *alone]


def _resized(inputs: _Inputs, shape: tuple[int, ...]) -> _Inputs:
    numbered = enumerate(inputs.items(), 5)
    return {name: ordinary(shape, dt.as_dtype(x.dtype), seed) for seed, (name, x) in numbered}


def _jitted(sample: Sample) -> Sample:
    names = ", ".join(sample.inputs)
    code = f"ab.jit(lambda {names}: {sample.code})({names})"
    return replace(sample, code=code, reference=None, fresh=False)


def _is_valid(program: Sample) -> bool:
    specs = [ab.TensorSpec(x.shape, dt.as_dtype(x.dtype)) for x in program.inputs.values()]
    try:
        ab.infer_shapes(program.function, *specs)
    except ab.errors.Error:
        return False
    return True
