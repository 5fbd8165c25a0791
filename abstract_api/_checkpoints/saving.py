"""`save`: turning a tree into named arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from abstract_api._array.tensor import Tensor
from abstract_api._checkpoints import leaves
from abstract_api._checkpoints.committing import commit, holds_anything
from abstract_api._checkpoints.formats import checksums, extras
from abstract_api._checkpoints.formats.safetensors_format import CODES, METADATA
from abstract_api._checkpoints.hidden_arrays import refuse_hidden_arrays
from abstract_api._checkpoints.storage.paths import Options, Path, path_text, storage_of
from abstract_api._core import dtypes as dt
from abstract_api._dispatch.immediate import ImmediateTensorHandle
from abstract_api._support.printable import without_secrets
from abstract_api._transforms.base.leaves import Array, spec_of_array
from abstract_api._transforms.jit.signals import before_due_signals
from abstract_api.errors import ArgumentError, DTypeError, RangeError, TracingError
from abstract_api.nn._modules.slices import refuse_slices
from abstract_api.rtti import isa


@before_due_signals
def save(
    path: Path,
    tree: Any,
    *,
    max_shard_bytes: int | None = None,
    metadata: Mapping[str, str] | None = None,
    storage_options: Options = None,
) -> None:
    """Write the leaves of `tree` as safetensors, under the names that `ab.tree.names` gives.

    `path` is a `.safetensors` file or else a folder, on disk or at an fsspec URL. More data than
    `max_shard_bytes` is split into shards with an index. If the save fails or is killed, the
    checkpoint that was there stays whole.
    """
    text = path_text(path)
    refuse_slices("save", tree, "Call distributed.save on every rank.")
    arrays, notes, has_strings = prepared(tree, max_shard_bytes, metadata)
    storage, inner = storage_of(text, storage_options)
    if not arrays and not has_strings and holds_anything(storage, inner):
        raise ArgumentError(
            f"save: this {type(tree).__name__} has no array, number or string, and would leave "
            f"{without_secrets(text)!r} empty. Save the model itself, or else delete the "
            "checkpoint first."
        )
    commit(storage, inner, arrays, notes, max_shard_bytes)


def prepared(
    tree: Any, max_shard_bytes: int | None, metadata: Mapping[str, str] | None
) -> tuple[dict[str, Array], dict[str, str], bool]:
    """The arrays and the metadata to write, and whether the tree has strings."""
    if max_shard_bytes is not None and (type(max_shard_bytes) is not int or max_shard_bytes < 1):
        raise ArgumentError(f"save: max_shard_bytes is a positive int, not {max_shard_bytes!r}")
    arrays, rest = _sorted_leaves(tree)
    # transformers refuses a file that does not say whose layout its weights are in.
    notes = {"format": "pt", **_checked(metadata), **rest.as_metadata()}
    notes.pop(checksums.KEY, None)  # Metadata copied from another file has stale checksums.
    return arrays, notes, bool(rest.strings)


def _sorted_leaves(tree: Any) -> tuple[dict[str, Array], extras.Extras]:
    arrays: dict[str, Array] = {}
    rest = extras.Extras({}, {})
    first_names: dict[int, str] = {}
    named, further = leaves.named_leaves("save", tree)
    refuse_hidden_arrays("save", tree, named)
    for name, leaf in [*named.items(), *((name, named[first]) for name, first in further.items())]:
        if name == METADATA or not _is_text(name):
            raise ArgumentError(f"save: safetensors does not allow the name {name!r}: change it")
        if isinstance(leaf, str):
            rest.strings[name] = leaf
        elif leaves.is_number(leaf):
            arrays[name] = _storable(name, _number(name, leaf))
        elif not leaves.is_code(leaf):
            first = first_names.setdefault(id(leaf), name)
            if first == name:
                arrays[name] = _storable(name, leaf)
            else:
                rest.tied[name] = first
    return arrays, rest


def _number(name: str, number: Any) -> Array:
    """A number as a 0-d array that holds it exactly."""
    if isinstance(number, bool) or not isinstance(number, int):
        return np.asarray(number)
    if not -(2**63) <= number < 2**64:
        raise RangeError(f"save: {name!r} does not fit in 64 bits: save it as a string")
    return np.asarray(number, np.int64 if number < 2**63 else np.uint64)


def _storable(name: str, leaf: object) -> Array:
    array = leaves.array_of("save", name, leaf)
    if isinstance(array, Tensor) and not isa(array.handle, ImmediateTensorHandle):
        raise TracingError(
            f"save: {name!r} belongs to a transform, such as jit, grad or vmap. Return it from "
            "the transformed function, and save it outside."
        )
    dtype = spec_of_array(array).dtype
    if dtype not in CODES:
        raise DTypeError(
            f"save: {name!r} is {dtype}, which safetensors does not have. Cast it to "
            f"{dt.complex64}, or save its real and imaginary parts."
        )
    # Another thread or a signal handler may assign to the tensor before it is written.
    return Tensor(array.handle) if isinstance(array, Tensor) else array


def _checked(metadata: Mapping[str, str] | None) -> Mapping[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise ArgumentError(f"save: metadata is a dict of strings, not {metadata!r:.80}")
    for key, value in metadata.items():
        if not (_is_text(key) and _is_text(value)):
            raise ArgumentError(
                f"save: metadata maps strings to strings, but has {key!r:.80}: {value!r:.80}. "
                "Use str(), or put numbers in the tree."
            )
    if extras.KEY in metadata:
        raise ArgumentError(f"save: the metadata key {extras.KEY!r} is reserved: use another")
    return metadata


def _is_text(value: object) -> bool:
    """Whether `value` is a string that UTF-8 can hold, which a lone surrogate is not."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value
