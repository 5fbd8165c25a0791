"""`load`: reading a whole checkpoint, as a dict or into the structure of a tree."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import Any, TypeVar, overload

import numpy as np

from abstract_api import tree as trees
from abstract_api._array.conversion import asarray
from abstract_api._array.tensor import Device, Tensor
from abstract_api._checkpoints import leaves
from abstract_api._checkpoints.hidden_arrays import refuse_hidden_arrays
from abstract_api._checkpoints.matching import Request, match, refuse
from abstract_api._checkpoints.reader import OpenCheckpoint
from abstract_api._checkpoints.storage.paths import Options, Path
from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import DType
from abstract_api._core.host import HostArray, cast_array
from abstract_api._core.interfaces import AbstractContext
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import as_device
from abstract_api.errors import ArgumentError, RangeError
from abstract_api.nn._modules.slices import Slice, named_slices, refuse_stray_slices
from abstract_api.rtti import isa

_K = TypeVar("_K")
_T = TypeVar("_T")


@overload
def load(
    path: Path,
    like: None = None,
    device: Device = None,
    *,
    strict: bool = True,
    cast: bool = False,
    storage_options: Options = None,
) -> dict[str, Tensor]: ...
@overload
def load(
    path: Path,
    like: TensorSpec,
    device: Device = None,
    *,
    strict: bool = True,
    cast: bool = False,
    storage_options: Options = None,
) -> Tensor: ...
@overload
def load(
    path: Path,
    like: Mapping[_K, TensorSpec],
    device: Device = None,
    *,
    strict: bool = True,
    cast: bool = False,
    storage_options: Options = None,
) -> dict[_K, Tensor]: ...
@overload
def load(
    path: Path,
    like: _T,
    device: Device = None,
    *,
    strict: bool = True,
    cast: bool = False,
    storage_options: Options = None,
) -> _T: ...
def load(
    path: Path,
    like: Any = None,
    device: Device = None,
    *,
    strict: bool = True,
    cast: bool = False,
    storage_options: Options = None,
) -> Any:
    """Read a safetensors file, an index of shards, a folder with either, `.npz` or `.npy`.

    Without `like`, the result is a dict by name. With it, the result has the structure of `like`,
    whose names, shapes and dtypes the checkpoint must match. With `strict=False` the checkpoint may
    hold more, and with `cast=True` its tensors take the dtypes of `like`. float8 loads only with
    `cast=True`, and without `like` as float32.

    A tensor goes to `device`, or else where its counterpart in `like` is, or else where new
    tensors go. Of a sharded model in `like`, each rank gets its own slices. `path` may be an
    fsspec URL, and `storage_options` go to fsspec.
    """
    if isinstance(like, str) or isa(like, AbstractContext):
        raise ArgumentError(
            f"load: `like` is a tree, not {like!r:.80}. For a device, write device=."
        )
    target = None if device is None else as_device(device)
    with closing(OpenCheckpoint(path, storage_options, widen=cast)) as reader:
        if like is None:
            reader.refuse_unreadable(reader.unreadable if strict else [])
            tensors = {name: asarray(reader.read(name), device=target) for name in reader.entries}
            by_name = {name: tensors[reader.stored_as[name]] for name in reader.specs}
            return by_name | reader.strings
        named, aliases = leaves.named_leaves("load", like)
        refuse_hidden_arrays("load", like, named)
        refuse_stray_slices("load", like)
        slices = named_slices(like)
        for name, cut in slices.items():
            cut.check(name, named[name])
        wholes = {name: TensorSpec(cut.shape, named[name].dtype) for name, cut in slices.items()}
        requests = match(reader, named | wholes, aliases, strict, cast)
        refuse(reader, _broken_ties(reader, requests))
        own = {
            name: _own_slice(reader, requests.pop(name), cut, target or _device_of(named[name]))
            for name, cut in slices.items()
        }
        loaded = _filled(reader, named, requests, target) | own
    return trees.unflatten(trees.structure(like), loaded.values())


def _device_of(leaf: object) -> AbstractContext:
    return as_device(leaf.device if isinstance(leaf, Tensor) else None)


def _own_slice(
    reader: OpenCheckpoint, request: Request, cut: Slice, device: AbstractContext
) -> Tensor:
    def piece(rank: int, home: AbstractContext) -> Tensor:
        run = _fitting(reader, request.sources[0], request.spec.dtype, cut.span(rank))
        padded = np.zeros(cut.local_shape, run.dtype)
        padded[..., : run.size] = run
        return asarray(padded, dtype=request.spec.dtype, device=home)

    return cut.ranks.assembled(piece, device)


def _broken_ties(reader: OpenCheckpoint, requests: Mapping[str, Request]) -> list[str]:
    """A fault for each parameter that has several names, and different values under them."""

    def differ(one: str, other: str) -> bool:
        if reader.stored_as[one] == reader.stored_as[other]:
            return False
        return reader.specs[one] is not reader.specs[other] or bits(one) != bits(other)

    def bits(name: str) -> bytes:
        import hashlib

        # By their digests, two large tensors need not be in memory together.
        return hashlib.sha256(reader.read(name).ravel().view(np.uint8).data).digest()

    return [
        f"{first!r} and {other!r} are tied in `like`, but differ in the checkpoint"
        for (first, *others), _, _ in requests.values()
        for other in others
        if differ(first, other)
    ]


def _filled(
    reader: OpenCheckpoint,
    like: Mapping[str, Any],
    requests: Mapping[str, Request],
    device: AbstractContext | None,
) -> dict[str, Any]:
    result = dict(like)
    read: dict[tuple[str, DType, AbstractContext], Tensor] = {}
    made: dict[tuple[str, int], Tensor] = {}
    for name, leaf in like.items():
        if isinstance(leaf, str):
            result[name] = type(leaf)(reader.strings[name])
        elif leaves.is_number(leaf):
            dtype = requests[name].spec.dtype if isinstance(leaf, np.generic) else None
            number = _fitting(reader, requests[name].sources[0], dtype)[()]
            result[name] = type(leaf)(number if isinstance(leaf, np.generic) else number.item())
        elif name in requests:
            (source, *_), spec, home = requests[name]
            stored, target = reader.stored_as[source], as_device(device or home)
            key = stored, spec.dtype, target
            if key not in read:
                read[key] = asarray(
                    _fitting(reader, source, spec.dtype), dtype=spec.dtype, device=target
                )
            # What the file ties shares its data, but is one object only if `like` ties it too.
            tensor = Tensor(read[key].handle)
            is_spec = isinstance(leaf, TensorSpec)
            result[name] = tensor if is_spec else made.setdefault((stored, id(leaf)), tensor)
    return result


def _fitting(
    reader: OpenCheckpoint, name: str, dtype: DType | None, span: tuple[int, int] | None = None
) -> HostArray:
    """A stored array, which is checked not to wrap around or overflow in a cast to `dtype`."""
    array = reader.read(name, span)
    if dtype is None or np.can_cast(array.dtype, dtype.numpy):
        return array
    for value in _extremes(array):
        if dtype in dt.INTEGRAL:
            low, high = dt.integer_range(dtype)
            fits = low <= value <= high
        else:
            fits = bool(np.isfinite(cast_array(np.asarray(float(value)), dt.real_dtype(dtype))))
        if not fits:
            raise RangeError(
                f"load: {name!r} in {reader.path!r} holds {value}, which does not fit in {dtype}. "
                f"Give it a wider dtype in `like`, such as {array.dtype}."
            )
    return array


def _extremes(array: HostArray) -> list[Any]:
    """Python numbers that bound the finite values of an array, or of its complex parts."""
    if array.dtype.kind == "c":
        return [*_extremes(array.real), *_extremes(array.imag)]
    finite = np.isfinite(array)
    where = True if finite.all() else finite  # A mask makes a reduction many times slower.
    return [end(initial=0, where=where).item() for end in (array.min, array.max)]
