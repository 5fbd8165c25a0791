"""The ways in which a sample is run."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import numpy as np

import abstract_api as ab
from abstract_api.backend import EagerContext, HostArray, dtypes as dt
from abstract_api.rtti import isa
from abstract_conformance._checks.compare import compare, require
from abstract_conformance._samples.sample import Sample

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


def is_gap(error: Exception) -> TypeGuard[ab.errors.UnsupportedError]:
    """Whether the error says that the backend lacks a kernel or a dtype."""
    return isinstance(error, ab.errors.UnsupportedError) and error.dtype is not None


@contextmanager
def raising(error: type[Exception], *phrases: str) -> Iterator[None]:
    """Require the block to raise `error`, with these phrases in its message."""
    try:
        yield
    except error as raised:
        if is_gap(raised):
            raise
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


def staged(target: Target, f: Function, symbolic: bool = False) -> Function:
    """`f`, run as a graph."""

    def call(*tensors: ab.Tensor) -> Any:
        specs = _specs(tensors, symbolic)
        if target.traces:
            return _by_hand(target, f, specs)(*tensors)
        return (ab.trace(f, *specs) if symbolic else ab.jit(f))(*tensors)

    return call


def _strided(array: HostArray) -> HostArray:
    """The same values, transposed in memory and with gaps between them."""
    return np.stack([array.T, array.T], -1).copy()[..., 0].T


def _transposed(array: HostArray) -> HostArray:
    """The same values, with the second axis last in memory: transposed, or channels last."""
    if array.ndim < 3:
        return array.copy("F")
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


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
    inputs: Mapping[str, HostArray] | None = None,
) -> bool:
    """Check the result, and say whether it shares memory with an input."""
    inputs, shared = inputs or sample.inputs, False
    with device:
        tensors = [ab.asarray(layout(array)) for array in inputs.values()]
        if sample.raises:
            with raising(sample.raises):
                np.asarray(f(*tensors))
        else:
            compare(result := f(*tensors), sample, device)
            # Where no array is ever written to, no one can tell a view from a copy.
            if getattr(device, "buffers", None) is not None and isinstance(result, ab.Tensor):
                shared = any(np.shares_memory(np.asarray(result), np.asarray(x)) for x in tensors)
            require(not (fresh and shared), "the result shares memory with an input")
    for (name, array), tensor in zip(inputs.items(), tensors, strict=True):
        require(np.asarray(tensor).tobytes() == array.tobytes(), f"the input {name} was changed")
    return shared


def eager(target: Target, sample: Sample) -> bool:
    """Op by op, on contiguous, strided and reversed inputs. True if a result was a view."""
    return on_each_layout(target, sample, sample.function)


def on_each_layout(target: Target, sample: Sample, f: Function) -> bool:
    """As `eager`, with `f` in the place of the sample's expression."""
    has_layout = not sample.raises and any(x.ndim for x in sample.inputs.values())
    layouts = (np.copy, _strided, _reversed) if has_layout and not sample.large else (np.copy,)
    views = [_check_value(f, sample, target.host, layout, sample.fresh) for layout in layouts]
    return any(views)


def traced(target: Target, sample: Sample) -> None:
    """As a graph, traced for these shapes."""
    if not sample.traceable and not sample.raises:
        sample = replace(sample, reference=ab.errors.TracingError)
    _check_value(staged(target, sample.function), sample, target.host)


def symbolic(target: Target, sample: Sample) -> None:
    """As a graph, traced with named dimensions."""
    _check_value(staged(target, sample.function, symbolic=True), sample, target.host)


def decomposed(target: Target, sample: Sample) -> None:
    """On primitives alone."""
    _check_value(sample.function, sample, target.host.decomposing())  # type: ignore[attr-defined]


def large(target: Target, sample: Sample, decomposes: bool) -> None:
    """Op by op on two layouts, as a graph and on primitives, while its reference is at hand."""
    f, host = sample.function, target.host
    if not target.traces:
        _check_value(f, sample, host)
        if any(x.ndim > 1 for x in sample.inputs.values()):
            _check_value(f, sample, host, _transposed)
        if decomposes and isa(host, EagerContext):
            decomposed(target, sample)
    traced(target, sample)


def _among_others(array: HostArray) -> HostArray:
    """Four lanes, of which the second is `array`. The others hold its values in another order."""
    other = np.roll(array, 1) if array.size > 1 else np.zeros_like(array)
    return np.stack([other, array, other, other])


def vmap(target: Target, sample: Sample) -> None:
    """As one lane among others, with all inputs batched, and with each alone."""
    if not sample.traceable and not sample.raises:
        sample = replace(sample, reference=ab.errors.TracingError)
    names = list(sample.inputs)
    alone = [[name] for name in names] if len(names) > 1 and not sample.raises else []
    for batched in [names, *alone]:
        lanes = {n: _among_others(x) if n in batched else x for n, x in sample.inputs.items()}
        # A sample may assign to its inputs, which vmap allows only for a copy.
        f = ab.vmap(
            lambda *xs: sample.function(*map(copy.copy, xs)),
            tuple(0 if name in batched else None for name in names),
        )
        if target.traces:
            f = staged(target, f, sample.symbolic and not sample.raises)
        _check_value(lambda *xs, f=f: f(*xs)[1], sample, target.host, inputs=lanes)
