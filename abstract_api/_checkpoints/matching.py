"""Comparing the leaves of `like=` with what a checkpoint has, before any data is read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from abstract_api._array.tensor import Tensor
from abstract_api._checkpoints import leaves
from abstract_api._checkpoints.reader import OpenCheckpoint
from abstract_api._core.dtypes import FLOATING, INTEGRAL, DType, as_dtype
from abstract_api._core.interfaces import AbstractContext
from abstract_api._core.promotion import kind_rank
from abstract_api._core.specs import TensorSpec, bind_dimensions
from abstract_api._transforms.base.leaves import spec_of_array
from abstract_api.errors import FormatError, ShapeError


class Request(NamedTuple):
    """What a leaf that is an array, a spec or a number asks for."""

    sources: list[str]
    """The names to read it from. Only a module's tied parameter can have several."""
    spec: TensorSpec
    device: AbstractContext | None


def match(
    reader: OpenCheckpoint,
    like: Mapping[str, Any],
    aliases: Mapping[str, str],
    strict: bool,
    cast: bool,
) -> dict[str, Request]:
    """The requests of the leaves, which the checkpoint is checked to meet."""
    reader.refuse_unreadable(reader.unreadable if strict else [*like, *aliases])
    requests = dict(_requests(reader, like, aliases))
    faults = [
        f"{name!r} is missing from the checkpoint, as a string"
        for name, leaf in like.items()
        if isinstance(leaf, str) and name not in reader.strings
    ]
    for name, request in requests.items():
        if not request.sources:
            faults.append(f"{name!r} is missing from the checkpoint")
        for source in request.sources:
            if scale := _unused_scale(reader, source, request.spec, like):
                faults.append(f"{source!r} is quantised, and means nothing without {scale!r}")
            elif fault := _misfit(reader.specs[source], request.spec, like[name], cast):
                faults.append(f"{source!r} {fault}")
    for name in [*reader.specs, *reader.strings] if strict else []:
        if name not in aliases and (name not in like or leaves.is_code(like[name])):
            faults.append(f"{name!r} is not in `like` (strict=False skips it)")
    refuse(reader, faults)
    return requests


def refuse(reader: OpenCheckpoint, faults: list[str]) -> None:
    """Raise if there are any faults, with a line for each."""
    if faults:
        raise FormatError("\n  ".join([f"{reader.path!r} does not match `like`:", *faults]))


def _requests(
    reader: OpenCheckpoint, like: Mapping[str, Any], aliases: Mapping[str, str]
) -> Iterator[tuple[str, Request]]:
    own: defaultdict[str, list[str]] = defaultdict(list)
    for name in [*like, *aliases]:
        if name in reader.specs:
            own[aliases.get(name, name)].append(name)
    of_same_object = {id(like[name]): sources for name, sources in own.items()}
    for name, leaf in like.items():
        # Equal specs are one object, and so are small ints, but that does not tie them.
        if isinstance(leaf, TensorSpec):
            yield name, Request(own[name], leaf, None)
        elif leaves.is_number(leaf):
            yield name, Request(own[name], TensorSpec((), _dtype_of_number(leaf)), None)
        elif not isinstance(leaf, str) and not leaves.is_code(leaf):
            array = leaves.array_of("load", name, leaf)
            # Its own name comes first: one tensor of zeros may stand for several in the file.
            sources = own[name] or of_same_object.get(id(leaf), [])
            device = array.device if isinstance(array, Tensor) else None
            yield name, Request(sources, spec_of_array(array), device)


def _dtype_of_number(number: object) -> DType:
    if isinstance(number, np.generic):
        return as_dtype(number.dtype)
    return next(as_dtype(kind) for kind in (bool, int, float, complex) if isinstance(number, kind))


def _unused_scale(
    reader: OpenCheckpoint, name: str, wanted: TensorSpec, like: Mapping[str, Any]
) -> str | None:
    """For integers that would be cast to floats, a scale stored beside them that `like` lacks."""
    if reader.specs[name].dtype not in INTEGRAL or wanted.dtype not in FLOATING:
        return None
    beside = f"{name}_scale", f"{name.removesuffix('weight')}scale"
    return next((scale for scale in beside if scale in reader.specs and scale not in like), None)


def _misfit(found: TensorSpec, wanted: TensorSpec, leaf: object, cast: bool) -> str | None:
    untyped = leaves.is_number(leaf) and not isinstance(leaf, np.generic)
    shown = f"a Python {type(leaf).__name__}" if untyped else wanted
    fault = f"is {found} in the checkpoint, and {shown} in `like`"
    try:
        bind_dimensions([TensorSpec(wanted.shape, found.dtype)], [found])
    except ShapeError:
        return fault
    if kind_rank(found.dtype) > kind_rank(wanted.dtype):
        return fault
    return (
        None
        if found.dtype is wanted.dtype or cast or untyped
        else f"{fault} (cast=True converts it)"
    )
