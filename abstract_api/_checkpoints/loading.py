"""`load`: reading a whole checkpoint, as a dict or into the structure of a tree."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from abstract_api import tree as trees
from abstract_api._array.conversion import asarray
from abstract_api._array.tensor import Device, Tensor
from abstract_api._checkpoints import leaves
from abstract_api._checkpoints.reader import CheckpointReader
from abstract_api._checkpoints.storage import Options, Path
from abstract_api._core.dtypes import DType, as_dtype
from abstract_api._core.interfaces import AbstractContext
from abstract_api._core.promotion import kind_rank
from abstract_api._core.specs import TensorSpec, bind_dimensions
from abstract_api._dispatch.scope import as_device
from abstract_api._transforms.leaves import spec_of_array
from abstract_api.errors import FormatError, ShapeError


def load(
    path: Path,
    like: Any = None,
    device: Device = None,
    *,
    strict: bool = True,
    cast: bool = False,
    storage_options: Options = None,
) -> Any:
    """Read a safetensors file, an index of shards, a folder with either, or an `.npz` file.

    Without `like`, the result is a dict by name. With it, the result has the structure of `like`,
    whose names, shapes and dtypes the checkpoint must match. With `strict=False` the checkpoint may
    hold more, and with `cast=True` its tensors take the dtypes of `like`.

    A tensor goes to `device`, or else where its counterpart in `like` is, or else where new
    tensors go. `path` may be an fsspec URL, and `storage_options` go to fsspec.
    """
    target = None if device is None else as_device(device)
    with CheckpointReader(path, storage_options=storage_options) as reader:
        if like is None:
            return _filled(reader, {**reader.specs, **reader._strings}, target, strict, cast)
        loaded = _filled(reader, leaves.named_leaves("load", like), target, strict, cast)
    return trees.unflatten(trees.structure(like), loaded.values())


class _Request(NamedTuple):
    """What a leaf of `like` asks for."""

    source: str
    """The name to read, which is another than the leaf's own only for a tied leaf."""
    spec: TensorSpec
    device: AbstractContext | None


def _filled(
    reader: CheckpointReader,
    like: Mapping[str, Any],
    device: AbstractContext | None,
    strict: bool,
    cast: bool,
) -> dict[str, Any]:
    requests = _requests(reader, like)
    faults = list(_faults(reader, like, requests, strict, cast))
    if faults:
        raise FormatError("\n  ".join([f"{reader._path!r} does not match `like`:", *faults]))

    result = dict(like)
    read: dict[tuple[str, DType, AbstractContext], Tensor] = {}
    for name, leaf in like.items():
        if isinstance(leaf, str):
            result[name] = reader._strings[name]
        elif leaves.is_number(leaf):
            number = reader._array(name)[()]
            result[name] = type(leaf)(number if isinstance(leaf, np.generic) else number.item())
        elif name in requests:
            source, spec, home = requests[name]
            key = reader._stored_as[source], spec.dtype, as_device(device or home)
            if key not in read:
                read[key] = asarray(reader._array(source), dtype=spec.dtype, device=key[2])
            # Tied leaves share their data. As separate tensors, assigning to one leaves the other.
            result[name] = Tensor(read[key].handle)
    return result


def _requests(reader: CheckpointReader, like: Mapping[str, Any]) -> dict[str, _Request]:
    """A request for each leaf that is an array, a spec or a number."""
    stored = {leaves.identity(leaf): name for name, leaf in like.items() if name in reader.specs}
    requests = {}
    for name, leaf in like.items():
        # Equal specs are one object, and so are small ints, but that does not tie them.
        if isinstance(leaf, TensorSpec):
            requests[name] = _Request(name, leaf, None)
        elif leaves.is_number(leaf):
            requests[name] = _Request(name, TensorSpec((), _dtype_of_number(leaf)), None)
        elif not isinstance(leaf, str) and not leaves.is_code(leaf):
            array = leaves.array_of("load", name, leaf)
            source = name if name in reader.specs else stored.get(leaves.identity(leaf), name)
            home = array.device if isinstance(array, Tensor) else None
            requests[name] = _Request(source, spec_of_array(array), home)
    return requests


def _dtype_of_number(number: object) -> DType:
    if isinstance(number, np.generic):
        return as_dtype(number.dtype)
    return next(as_dtype(kind) for kind in (bool, int, float, complex) if isinstance(number, kind))


def _faults(
    reader: CheckpointReader,
    like: Mapping[str, Any],
    requests: Mapping[str, _Request],
    strict: bool,
    cast: bool,
) -> Iterator[str]:
    """A line for each name at fault."""
    for name, leaf in like.items():
        if isinstance(leaf, str) and name not in reader._strings:
            yield f"{name!r} is missing from the checkpoint, as a string"
    for name, (source, wanted, _) in requests.items():
        found = reader.specs.get(source)
        if found is None:
            yield f"{name!r} is missing from the checkpoint"
            continue
        leaf = like[name]
        untyped = leaves.is_number(leaf) and not isinstance(leaf, np.generic)
        castable = kind_rank(found.dtype) <= kind_rank(wanted.dtype)
        shown = f"a Python {type(leaf).__name__}" if untyped else wanted
        fault = f"{name!r} is {found} in the checkpoint, and {shown} in `like`"
        if not castable or not _fits(wanted, found):
            yield fault
        elif found.dtype is not wanted.dtype and not (cast or untyped):
            yield f"{fault} (cast=True converts it)"
    for name in [*reader.specs, *reader._strings] if strict else []:
        if name not in like:
            yield f"{name!r} is not in `like` (strict=False skips it)"


def _fits(wanted: TensorSpec, found: TensorSpec) -> bool:
    """Whether the shapes agree. A spec may leave sizes open."""
    try:
        bind_dimensions([TensorSpec(wanted.shape, found.dtype)], [found])
    except ShapeError:
        return False
    return True
