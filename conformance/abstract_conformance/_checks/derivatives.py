"""The modes that compare derivatives with finite differences of a sample's reference."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import abstract_api as ab
from abstract_api.backend import HostArray, dtypes as dt
from abstract_conformance._checks.compare import require, require_equal
from abstract_conformance._checks.modes import ONE_OF_EACH_KIND, Function, Target, raising, staged
from abstract_conformance._samples.exact import build, each, elements, exact, spacing, typed
from abstract_conformance._samples.sample import Sample


class _Slope:
    """The derivative of a sample's reference, along a random direction for each floating input."""

    def __init__(self, sample: Sample) -> None:
        assert sample.dtype is not None
        self.arrays = arrays = list(sample.inputs.values())
        dtypes = {i: dt.as_dtype(x.dtype) for i, x in enumerate(arrays)}
        self.varied = tuple(i for i in dtypes if dtypes[i] in dt.FLOATING)
        self.dtypes = [sample.dtype, *(dtypes[i] for i in self.varied)]
        self.tolerance = max(1e-6, *(max(8, sample.ulps) * spacing(1, d) for d in self.dtypes))
        source = random.Random(0)
        self.weights = _draw(source, sample.expected.shape, 0.5, sample.dtype)
        self.directions = {i: _draw(source, arrays[i].shape, -1, dtypes[i]) for i in self.varied}

        def reference_at(step: float) -> HostArray:
            shift = each(lambda x, v: x + step * v)
            moved = [
                shift(exact(x), exact(self.directions[i])) if i in self.varied else exact(x)
                for i, x in enumerate(arrays)
            ]
            return exact(sample.reference(*moved))

        self.expected = each(lambda a, b: (a - b) / 2e-6)(reference_at(1e-6), reference_at(-1e-6))


_slope_of = functools.lru_cache(256)(_Slope)


def _draw(source: random.Random, shape: Sequence[int], low: float, dtype: dt.DType) -> HostArray:
    real, imag = (build(shape, lambda _: source.uniform(low, low + 2)) for _ in range(2))
    return typed(each(complex)(real, imag) if dtype in dt.COMPLEX else real, dtype)


def _dot(a: HostArray, b: HostArray) -> Any:
    """The inner product in which a complex number is two real ones."""
    return sum((x * y.conjugate()).real for x, y in zip(elements(a), elements(b), strict=True))


def _results(target: Target, sample: Sample, f: Function, mode: str) -> Iterator[list[HostArray]]:
    """What `f` gives eagerly and traced. Where the sample says so, it must refuse instead."""
    slope = _slope_of(sample)
    ways = {} if target.traces else {"eager": f}
    # Rules trace alike for all dtypes of a kind, and the kernels have been run eagerly.
    if sample.traceable and (target.traces or slope.dtypes[-1] in ONE_OF_EACH_KIND):
        ways["traced"] = staged(target, f, sample.symbolic)
    for way in ways.values():
        with target.host:
            tensors = [ab.asarray(array.copy()) for array in slope.arrays]
            if sample.refuses == mode:
                with raising(ab.errors.UnsupportedError):
                    way(*tensors)
                continue
            results = ab.tree.leaves(way(*tensors))
        yield list(map(np.asarray, results))


def gradient(target: Target, sample: Sample) -> None:
    """In reverse mode, and in float64 to second order."""
    slope = _slope_of(sample)
    expected = _dot(slope.expected, exact(slope.weights))

    def total(*xs: ab.Tensor) -> ab.Tensor:
        return ab.sum(ab.real(sample.function(*xs) * ab.conj(slope.weights)))

    for gradients in _results(target, sample, ab.grad(total, slope.varied), "gradient"):
        found = size = 0.0
        for i, g in zip(slope.varied, gradients, strict=True):
            require_equal((g.shape, g.dtype), (slope.arrays[i].shape, slope.arrays[i].dtype))
            found += _dot(exact(g), exact(slope.directions[i]))
            size += sum(map(abs, elements(exact(g))))
        require(
            abs(found - expected) <= slope.tolerance * size + 1e-7,
            f"the slope along a random direction is {found}, not {expected}",
        )
    if all(dt.real_dtype(dtype) is dt.float64 for dtype in slope.dtypes) and not target.traces:
        with target.host:
            ab.check_grads(sample.function, [ab.asarray(x.copy()) for x in slope.arrays], order=2)


def jvp(target: Target, sample: Sample) -> None:
    """In forward mode, element by element."""
    slope = _slope_of(sample)

    def derivative(*xs: ab.Tensor) -> Any:
        def f(varied: dict[int, ab.Tensor]) -> ab.Tensor:
            return sample.function(*(varied.get(i, x) for i, x in enumerate(xs)))

        return ab.jvp(f, [{i: xs[i] for i in slope.varied}], [slope.directions])[1]

    # The directions are of size 1, and so are the terms that may cancel in a small derivative.
    allowed = slope.tolerance * max([1, *map(abs, elements(slope.expected))]) + 1e-7
    for (found,) in _results(target, sample, derivative, "jvp"):
        require_equal((found.shape, found.dtype), (slope.weights.shape, slope.weights.dtype))
        for a, b in zip(elements(exact(found)), elements(slope.expected), strict=True):
            require(abs(a - b) <= allowed, f"a tangent is {a}, not {b}")
