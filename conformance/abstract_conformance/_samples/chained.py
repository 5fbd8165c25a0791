"""Programs in which one op's result is an input of another, made from the samples of both."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace

import abstract_api as ab
from abstract_api.backend import OPS, DType, HostArray, dtypes as dt
from abstract_conformance._samples.inputs import ordinary
from abstract_conformance._samples.sample import Sample, traceable_samples

_MAX_DRAWN, _MAX_SPOILED = 200, 100
_Inputs = Mapping[str, HostArray]
_Shape = tuple[int, ...]


def chained(first: str, second: str, dtype: DType) -> list[Sample]:
    """A seeded sample of chains, smallest first, so that a failure is short to read."""
    distinct = {
        (program.code, *((x.shape, x.tobytes()) for x in program.inputs.values())): (program, shape)
        for inner in traceable_samples(first, dtype)
        for outer in traceable_samples(second, dtype)
        for program, shape in _chains(inner, outer, OPS[first].elementwise, OPS[second].elementwise)
    }
    shuffled = random.Random(0).sample(list(distinct.values()), len(distinct))
    valid = filter(None, itertools.starmap(_if_valid, shuffled))
    drawn = sorted(itertools.islice(valid, _MAX_DRAWN), key=_size)
    spoiled = filter(None, itertools.starmap(_spoiled, enumerate(drawn)))
    return sorted([*drawn, *itertools.islice(spoiled, _MAX_SPOILED)], key=_size)


def _size(program: Sample) -> int:
    return sum(x.size for x in program.inputs.values())


def _chains(
    inner: Sample, outer: Sample, stretches: bool, broadcasts: bool
) -> Iterator[tuple[Sample, _Shape]]:
    """`inner` in the place of each input of `outer`, with the shape that passes between them.

    An elementwise op takes the other's shapes.
    """
    for name, replaced in outer.inputs.items():
        if dt.as_dtype(replaced.dtype) is not inner.dtype:
            continue
        owns, shape = [inner.inputs], inner.expected.shape
        if stretches and not broadcasts:
            shape = replaced.shape
            full = _resized(inner.inputs, shape)
            owns = [{**full, **_resized({n: full[n]}, s, 7)} for n in full for s in _within(shape)]
        others = {f"{n}2": x for n, x in outer.inputs.items() if n != name}
        arguments = ", ".join(inner.code if n == name else f"{n}2" for n in outer.inputs)
        chain = replace(
            outer,
            code=f"(lambda {', '.join(outer.inputs)}: {outer.code})({arguments})",
            ulps=inner.ulps + outer.ulps,
            scale=max(inner.scale, outer.scale),
            signed_zeros=stretches and broadcasts and inner.signed_zeros and outer.signed_zeros,
            needs=inner.needs or outer.needs,
            imports=f"{inner.imports}\n{outer.imports}".strip(),
        )
        beside = [*_within(shape), (2, *shape)]
        choices = [_resized(others, s) for s in beside] if broadcasts else [others]
        for own, chosen in itertools.product(owns, choices):
            yield replace(chain, inputs={**own, **chosen}), shape


def _within(shape: _Shape) -> list[_Shape]:
    """Shapes that broadcast to this one: a scalar, itself and each axis alone."""
    alone = [(size, *[1] * (len(shape) - 1 - axis)) for axis, size in enumerate(shape)]
    return [(), shape, *alone]


def _resized(inputs: _Inputs, shape: _Shape, first_seed: int = 5) -> _Inputs:
    numbered = enumerate(inputs.items(), first_seed)
    return {name: ordinary(shape, dt.as_dtype(x.dtype), seed) for seed, (name, x) in numbered}


def _if_valid(program: Sample, between: _Shape) -> Sample | None:
    specs = [ab.TensorSpec(x.shape, dt.as_dtype(x.dtype)) for x in program.inputs.values()]
    try:
        result = ab.infer_shapes(program.function, *specs)
    except ab.errors.Error:
        return None
    # The second op's own tolerance is for its own input, where fewer terms may have cancelled.
    terms = math.prod(between) / max(1, math.prod(result.shape))
    return replace(program, scale=max(program.scale, terms)) if terms > 1 else program


def _spoiled(turn: int, program: Sample) -> Sample | None:
    """A copy with a NaN or an infinity in one input, cycling through inputs and values."""
    inputs = program.inputs
    names = [n for n, x in inputs.items() if x.size and dt.as_dtype(x.dtype) in dt.REAL_FLOATING]
    if not names:
        return None
    lap, chosen = divmod(turn, len(names))
    array = inputs[names[chosen]].copy()
    array.flat[-1] = (math.nan, math.inf, -math.inf)[lap % 3]
    return replace(program, inputs={**inputs, names[chosen]: array})
