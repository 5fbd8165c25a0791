"""`load`: reading a whole checkpoint, as a dict or into the structure of a tree."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from abstract_api import tree as trees
from abstract_api._array.conversion import asarray
from abstract_api._array.tensor import Device, Tensor
from abstract_api._checkpoints import leaves
from abstract_api._checkpoints.matching import Request, match, refuse
from abstract_api._checkpoints.paths import Options, Path
from abstract_api._checkpoints.reader import CheckpointReader
from abstract_api._core.dtypes import DType
from abstract_api._core.host import HostArray
from abstract_api._core.interfaces import AbstractContext
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import as_device
from abstract_api.errors import ArgumentError, RangeError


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
    if isinstance(like, str | AbstractContext):
        raise ArgumentError(
            f"load: `like` is a tree, not {like!r:.80}. For a device, write device=."
        )
    target = None if device is None else as_device(device)
    with CheckpointReader(path, storage_options=storage_options) as reader:
        if like is None:
            reader._refuse_unreadable(reader._unreadable if strict else [])
            tensors = {name: reader.read(name, target) for name in reader._entries}
            by_name = {name: tensors[reader._stored_as[name]] for name in reader.specs}
            return by_name | reader._strings
        named, further = leaves.named_leaves("load", like)
        requests = match(reader, named, further, strict, cast)
        refuse(reader, _broken_ties(reader, requests))
        loaded = _filled(reader, named, requests, target)
    return trees.unflatten(trees.structure(like), loaded.values())


def _broken_ties(reader: CheckpointReader, requests: Mapping[str, Request]) -> list[str]:
    """A fault for each parameter that has several names, and different values under them."""

    def differ(one: str, other: str) -> bool:
        if reader._stored_as[one] == reader._stored_as[other]:
            return False
        return reader.specs[one] is not reader.specs[other] or bits(one) != bits(other)

    def bits(name: str) -> bytes:
        import hashlib

        # By their digests, two large tensors need not be in memory together.
        return hashlib.sha256(reader._array(name).ravel().view(np.uint8).data).digest()

    return [
        f"{first!r} and {other!r} are tied in `like`, but differ in the checkpoint"
        for (first, *others), _, _ in requests.values()
        for other in others
        if differ(first, other)
    ]


def _filled(
    reader: CheckpointReader,
    like: Mapping[str, Any],
    requests: Mapping[str, Request],
    device: AbstractContext | None,
) -> dict[str, Any]:
    result = dict(like)
    read: dict[tuple[str, DType, AbstractContext], Tensor] = {}
    made: dict[tuple[str, int], Tensor] = {}
    for name, leaf in like.items():
        if isinstance(leaf, str):
            result[name] = type(leaf)(reader._strings[name])
        elif leaves.is_number(leaf):
            dtype = requests[name].spec.dtype if isinstance(leaf, np.generic) else None
            number = _fitting(reader, requests[name].sources[0], dtype)[()]
            result[name] = type(leaf)(number if isinstance(leaf, np.generic) else number.item())
        elif name in requests:
            (source, *_), spec, home = requests[name]
            stored, target = reader._stored_as[source], as_device(device or home)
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


def _fitting(reader: CheckpointReader, name: str, dtype: DType | None) -> HostArray:
    """A stored array, which is checked not to wrap around in a cast to `dtype`."""
    array = reader._array(name)
    if dtype is None or dtype.numpy.kind not in "iu" or np.can_cast(array.dtype, dtype.numpy):
        return array
    limits = np.iinfo(dtype.numpy)
    for value in (int(array.min(initial=0)), int(array.max(initial=0))):
        if not limits.min <= value <= limits.max:
            raise RangeError(
                f"load: {name!r} in {reader._path!r} holds {value}, which does not fit in {dtype}. "
                f"Give it a wider dtype in `like`, such as {array.dtype}."
            )
    return array
