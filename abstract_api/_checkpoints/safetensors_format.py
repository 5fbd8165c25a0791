"""The safetensors format: the length of a JSON header, the header, and the tensors' bytes.

The safetensors library reads only a mapped local file or bytes in memory, and writes only with
every tensor on the host at once. This reads and writes any file object, one tensor at a time.
"""

from __future__ import annotations

import functools
import json
import os
import sys
from collections import Counter
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from abstract_api._checkpoints.entries import Contents, Entry, byte_count
from abstract_api._core import dtypes as dt
from abstract_api._core.host import HostArray
from abstract_api._core.specs import TensorSpec
from abstract_api._transforms.leaves import Array, spec_of_array
from abstract_api.errors import ArgumentError, FormatError, ShapeError

METADATA = "__metadata__"
MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""
CODES = {
    dt.bool: "BOOL",
    dt.int8: "I8",
    dt.int16: "I16",
    dt.int32: "I32",
    dt.int64: "I64",
    dt.uint8: "U8",
    dt.uint16: "U16",
    dt.uint32: "U32",
    dt.uint64: "U64",
    dt.float16: "F16",
    dt.bfloat16: "BF16",
    dt.float32: "F32",
    dt.float64: "F64",
    dt.complex64: "C64",
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}
# A remote file holds a copy of what it moves in one call.
_CHUNK = 2**23


def write(file: IO[bytes], arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    """Write `arrays`, which may be strided or on any device."""
    specs = {name: spec_of_array(array) for name, array in arrays.items()}
    # The format allows no gaps, but with the widest dtypes first every tensor is aligned.
    order = sorted(specs, key=lambda name: -specs[name].dtype.bits)
    header: dict[str, Any] = {METADATA: dict(metadata)}
    end = 0
    for name in order:
        spec = specs[name]
        start, end = end, end + byte_count(spec)
        header[name] = {
            "dtype": CODES[spec.dtype],
            "shape": spec.shape,
            "data_offsets": (start, end),
        }
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise ArgumentError(
            f"save: the names and metadata take {len(text):,} bytes, and safetensors allows "
            f"{MAX_HEADER_BYTES:,}. Store large values as tensors."
        )
    file.write(len(text).to_bytes(8, "little") + text)
    for name in order:
        raw = _little_endian(np.asarray(arrays[name])).ravel().view(np.uint8)
        for start in range(0, raw.size, _CHUNK):
            file.write(raw[start : start + _CHUNK].data)


def starts_a_file(start: bytes) -> bool:
    """Whether a file with these first bytes has a header's length and then its opening brace."""
    return start[4:9] == b"\0\0\0\0{"


def contents(file: IO[bytes]) -> Contents:
    """Read and check the header. The entries read from `file` later."""
    size = file.seek(0, os.SEEK_END)
    if size < 8:
        raise FormatError(f"it is cut short: it has only {size} bytes")
    prefix = _read(file, 0, TensorSpec((8,), dt.uint8)).tobytes()
    length = int.from_bytes(prefix, "little")
    if length > MAX_HEADER_BYTES:
        raise FormatError(f"it is not a safetensors file: it starts with {prefix!r}")
    base = 8 + length
    if base > size:
        raise FormatError(f"it is cut short: it has {size:,} bytes, and its header needs {base:,}")
    header = json_object(_read(file, 8, TensorSpec((length,), dt.uint8)).tobytes(), "its header")
    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise FormatError(f"its {METADATA} should map names to strings, but is {metadata!r:.80}")

    entries, unreadable, spans = {}, {}, []
    for name, description in header.items():
        spec, start, end = _described(name, description)
        if spec is None:
            unreadable[name] = (
                f"{name!r} has the dtype {description['dtype']!r:.40}; those of tensors are "
                f"{', '.join(_DTYPES)}"
            )
        else:
            entries[name] = Entry(spec, functools.partial(_read, file, base + start, spec))
        spans.append((start, end, name))
    _check_spans(spans, base, size)
    return Contents(entries, metadata, unreadable)


def json_object(data: bytes | str, subject: str) -> dict[str, Any]:
    """The JSON object in `data`, which may not say two things about one name."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
            raise FormatError(f"{subject} has {name!r} more than once")
        return found

    try:
        value = json.loads(data, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{subject} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise FormatError(f"{subject} should be a JSON object, but is {value!r:.80}")
    return value


def _described(name: str, description: object) -> tuple[TensorSpec | None, int, int]:
    """A tensor's spec, or None if tensors do not have its dtype, and its offsets."""
    match description:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [start, end]} if all(
            type(number) is int and 0 <= number < 2**64 for number in (*shape, start, end)
        ):
            pass
        case _:
            raise FormatError(
                f"{name!r} should have a dtype, a shape and two data_offsets, with no negative "
                f"number, but is {description!r:.200}"
            )
    if code not in _DTYPES:
        if end < start:
            raise FormatError(f"{name!r} ends at {end:,}, before its start at {start:,}")
        return None, start, end
    try:
        spec = TensorSpec(shape, _DTYPES[code])
    except ShapeError as error:
        raise FormatError(f"{name!r}: {error}") from None
    if end - start != byte_count(spec):
        raise FormatError(
            f"{name!r} is {spec}, of {byte_count(spec):,} bytes, but its offsets are "
            f"{start:,} and {end:,}"
        )
    return spec, start, end


def _check_spans(spans: list[tuple[int, int, str]], base: int, size: int) -> None:
    """The tensors must fill the rest of the file, with no byte in two of them."""
    reached, last = 0, ""
    for start, end, name in sorted(spans):
        if start < reached:
            raise FormatError(f"the data of {last!r} and {name!r} overlap")
        if start > reached:
            raise FormatError(f"the {start - reached:,} bytes before {name!r} belong to no tensor")
        reached, last = end, name
    if base + reached > size:
        raise FormatError(
            f"it is cut short: it has {size:,} bytes, and {last!r} ends at {base + reached:,}"
        )
    if base + reached < size:
        raise FormatError(f"its last {size - base - reached:,} bytes belong to no tensor")


def _read(file: Any, offset: int, spec: TensorSpec) -> HostArray:
    array = np.empty(spec.shape, spec.dtype.numpy)
    raw = array.reshape(-1).view(np.uint8)
    file.seek(offset)
    done = 0
    while done < raw.size:
        count = file.readinto(raw[done : done + _CHUNK].data)
        if not count:
            raise FormatError(f"it is cut short: it ends before byte {offset + raw.size:,}")
        done += count
    if spec.dtype is dt.bool:
        np.minimum(raw, 1, out=raw)  # Backends disagree about any other byte.
    return _little_endian(array)


def _little_endian(array: HostArray) -> HostArray:
    """`array` in the byte order of files if it is in the machine's, and the other way round."""
    return array if sys.byteorder == "little" else array.byteswap()
