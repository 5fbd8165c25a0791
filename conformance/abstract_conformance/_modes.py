"""The ways in which a sample is run."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import abstract_api as ab
from abstract_api.backend import HostArray, dtypes as dt
from abstract_conformance._compare import compare, require, require_equal
from abstract_conformance._exact import build, each, elements, exact, spacing, typed
from abstract_conformance._samples import Sample

Function = Callable[..., Any]
ONE_OF_EACH_KIND = {dt.bool, dt.int32, dt.float32, dt.complex64}


@dataclass(frozen=True)
class Target:
    """A backend under test. If it traces, its graphs are run on `host`; else it is `host`."""

    name: str
    host: ab.ImmediateContext
    traces: bool

    def new_graph(self) -> ab.AbstractContext:
        """A fresh tracing context."""
        return ab.context(self.name if self.traces else "graph")


@contextmanager
def raising(error: type[Exception], *phrases: str) -> Iterator[None]:
    """Require the block to raise `error`, with these phrases in its message."""
    try:
        yield
    except error as raised:
        for phrase in phrases:
            require(phrase in str(raised), f"the message lacks {phrase!r}: {raised}")
    else:
        raise AssertionError(f"expected {error.__name__}, but nothing was raised")


def _by_hand(target: Target, f: Function, specs: Sequence[ab.TensorSpec]) -> Function:
    with target.new_graph() as graph:
        results = ab.tree.leaves(f(*(ab.Tensor(graph.add_parameter(spec)) for spec in specs)))
    return graph.finalize([x.handle for x in results])


def _specs(tensors: Sequence[ab.Tensor], symbolic: bool) -> list[ab.TensorSpec]:
    """The tensors' specs. Symbolic ones have a name for each size but 1, which broadcasts."""
    return [
        ab.TensorSpec([f"n{n}" if symbolic and n != 1 else n for n in x.shape], x.dtype)
        for x in tensors
    ]


def _staged(target: Target, f: Function, symbolic: bool = False) -> Function:
    def call(*tensors: ab.Tensor) -> Any:
        specs = _specs(tensors, symbolic)
        if target.traces:
            return _by_hand(target, f, specs)(*tensors)
        return (ab.trace(f, *specs) if symbolic else ab.jit(f))(*tensors)

    return call


def _strided(array: HostArray) -> HostArray:
    """The same values, transposed in memory and with gaps between them."""
    return np.stack([array.T, array.T], -1).copy()[..., 0].T


def _reversed(array: HostArray) -> HostArray:
    """The same values, with negative strides."""
    backwards: Any = (*[slice(None, None, -1)] * array.ndim, ...)
    return np.asarray(array[backwards].copy()[backwards])


def _check_value(
    f: Function,
    sample: Sample,
    device: ab.AbstractContext,
    layout: Callable[[HostArray], HostArray] = np.copy,
    fresh: bool = False,
) -> None:
    with device:
        tensors = [ab.asarray(layout(array)) for array in sample.inputs.values()]
        if sample.raises:
            with raising(sample.raises):
                np.asarray(f(*tensors))
        else:
            compare(result := f(*tensors), sample, device)
            shared = any(np.shares_memory(np.asarray(result), np.asarray(x)) for x in tensors)
            require(not (fresh and shared), "the result shares memory with an input")
    for (name, array), tensor in zip(sample.inputs.items(), tensors, strict=True):
        require(np.asarray(tensor).tobytes() == array.tobytes(), f"the input {name} was changed")


def eager(target: Target, sample: Sample) -> None:
    """Op by op, on contiguous, strided and reversed inputs."""
    has_layout = not sample.raises and any(x.ndim for x in sample.inputs.values())
    for layout in (np.copy, _strided, _reversed) if has_layout else (np.copy,):
        _check_value(sample.function, sample, target.host, layout, sample.fresh)


def traced(target: Target, sample: Sample) -> None:
    """As a graph, traced for these shapes."""
    if not sample.traceable and not sample.raises:
        sample = replace(sample, reference=ab.errors.TracingError)
    _check_value(_staged(target, sample.function), sample, target.host)


def symbolic(target: Target, sample: Sample) -> None:
    """As a graph, traced with named dimensions."""
    _check_value(_staged(target, sample.function, symbolic=True), sample, target.host)


def decomposed(target: Target, sample: Sample) -> None:
    """On primitives alone."""
    _check_value(sample.function, sample, target.host.decomposing())  # type: ignore[attr-defined]


def gradient(target: Target, sample: Sample) -> None:
    """The gradient against differences of the reference, and in float64 to second order."""
    assert sample.dtype is not None
    source = random.Random(0)
    arrays = list(sample.inputs.values())
    varied = tuple(i for i, x in enumerate(arrays) if dt.as_dtype(x.dtype) in dt.FLOATING)

    def draw(shape: Sequence[int], low: float, is_complex: bool) -> HostArray:
        real, imag = (build(shape, lambda _: source.uniform(low, low + 2)) for _ in range(2))
        return each(complex)(real, imag) if is_complex else real

    weights = typed(draw(sample.expected.shape, 0.5, sample.dtype in dt.COMPLEX), sample.dtype)
    directions = {i: draw(arrays[i].shape, -1, arrays[i].dtype.kind == "c") for i in varied}

    def reference_at(step: float) -> Any:
        shift = each(lambda x, v: x + step * v)
        moved = [
            shift(exact(x), directions[i]) if i in varied else exact(x)
            for i, x in enumerate(arrays)
        ]
        return _dot(exact(sample.reference(*moved)), exact(weights))

    expected = (reference_at(1e-6) - reference_at(-1e-6)) / 2e-6
    dtypes = [sample.dtype, *(dt.as_dtype(arrays[i].dtype) for i in varied)]
    tolerance = max(1e-6, *(max(8, sample.ulps) * spacing(1, dtype) for dtype in dtypes))

    f = ab.grad(lambda *xs: ab.sum(ab.real(sample.function(*xs) * ab.conj(weights))), varied)
    with target.host:
        tensors = [ab.asarray(array.copy()) for array in arrays]
        ways = [] if target.traces else [f]
        # Rules trace alike for all dtypes of a kind, and the kernels have been run eagerly.
        if sample.traceable and (target.traces or dtypes[-1] in ONE_OF_EACH_KIND):
            ways.append(_staged(target, f, sample.symbolic))
        for way in ways:
            found = size = 0.0
            for i, g in zip(varied, ab.tree.leaves(way(*tensors)), strict=True):
                array = np.asarray(g)
                require_equal((array.shape, array.dtype), (arrays[i].shape, arrays[i].dtype))
                found += _dot(exact(array), directions[i])
                size += sum(map(abs, elements(exact(array))))
            require(
                abs(found - expected) <= tolerance * size + 1e-7,
                f"the slope along a random direction is {found}, not {expected}",
            )
        if all(dt.real_dtype(dtype) is dt.float64 for dtype in dtypes) and not target.traces:
            ab.check_grads(sample.function, tensors, order=2)


def _dot(a: HostArray, b: HostArray) -> Any:
    """The inner product in which a complex number is two real ones."""
    return sum((x * y.conjugate()).real for x, y in zip(elements(a), elements(b), strict=True))


def applies(target: Target, mode: Function, sample: Sample) -> bool:
    """Whether it makes sense to run this sample in this mode."""
    if mode is gradient:
        has_floats = any(dt.as_dtype(x.dtype) in dt.FLOATING for x in sample.inputs.values())
        runs = sample.traceable or not target.traces
        return runs and sample.smooth and has_floats and sample.dtype in dt.FLOATING
    return mode is not symbolic or (sample.symbolic and sample.traceable)
