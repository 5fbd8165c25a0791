"""The safetensors format: the length of a JSON header, the header, and the tensors' bytes.

The safetensors library reads only a mapped local file or bytes in memory, and writes only with
every tensor on the host at once. This reads and writes any file object, one tensor at a time.
"""

from __future__ import annotations

import errno
import functools
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np

from abstract_api._checkpoints.formats import checksums
from abstract_api._checkpoints.formats.entries import Contents, Entry
from abstract_api._checkpoints.storage.files import CHUNK, File
from abstract_api._core import dtypes as dt
from abstract_api._core.host import HostArray
from abstract_api._core.specs import TensorSpec, byte_count
from abstract_api._transforms.base.leaves import Array, spec_of_array
from abstract_api.errors import ArgumentError, BackendError, FormatError, ShapeError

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
_FLOAT8 = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
"""What ml_dtypes calls each."""


def write(file: IO[bytes], arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> str:
    """Write `arrays`, which may be strided or on any device. Gives the header's checksum."""
    specs = {name: spec_of_array(array) for name, array in arrays.items()}
    # The format allows no gaps, but with the widest dtypes first every tensor is aligned.
    order = sorted(specs, key=lambda name: -specs[name].dtype.bits)
    # The header comes first and an upload cannot go back to it, so the data is gone over twice.
    sums = {name: checksums.of(_chunks(name, arrays[name], specs[name])) for name in order}
    header: dict[str, Any] = {METADATA: {checksums.KEY: " ".join(["", *sums.values()]), **metadata}}
    end = 0
    for name in order:
        spec = specs[name]
        start, end = end, end + byte_count(spec)
        header[name] = {
            "dtype": CODES[spec.dtype],
            "shape": spec.shape,
            "data_offsets": (start, end),
        }
    text, checksum = checksums.sealed(header)
    if len(text) > MAX_HEADER_BYTES:
        raise ArgumentError(
            f"save: the names and metadata take {len(text):,} bytes, and safetensors allows "
            f"{MAX_HEADER_BYTES:,}. Store large values as tensors."
        )
    file.write(len(text).to_bytes(8, "little") + text)
    for name in order:
        if checksums.of(_written(file, _chunks(name, arrays[name], specs[name]))) != sums[name]:
            raise ArgumentError(
                f"save: {name!r} was changed while it was being saved. Save a copy."
            )
    if file.tell() != 8 + len(text) + end:
        raise OSError(errno.EIO, f"save: wrote {file.tell():,} bytes of {8 + len(text) + end:,}")
    return checksum


def _chunks(name: str, array: Array, spec: TensorSpec) -> Iterator[memoryview]:
    """The bytes of an array, which is checked to be what the header says."""
    host = np.asarray(array)
    if host.dtype != spec.dtype.numpy or host.shape != spec.shape:
        raise BackendError(
            f"save: {name!r} is {spec}, but reached the host as {host.dtype}{list(host.shape)}, "
            "so nothing was saved. That is a bug in its backend: move it to another with "
            "ab.to_device."
        )
    raw = _little_endian(host).ravel().view(np.uint8)
    return (raw[start : start + CHUNK].data for start in range(0, raw.size, CHUNK))


def _written(file: IO[bytes], chunks: Iterable[memoryview]) -> Iterator[bytes]:
    # Another thread may write to the array. The file and the checksum get the same copy.
    for chunk in map(bytes, chunks):
        file.write(chunk)
        yield chunk


def starts_a_file(start: bytes) -> bool:
    """Whether a file with these first bytes has a header's length and then its opening brace."""
    return start[4:9] == b"\0\0\0\0{"


def contents(file: File, prefix: bytes) -> Contents:
    """Read and check the header, after the first 8 bytes. The entries read from `file` later."""
    size = file.size
    if size < 8:
        raise FormatError(f"it is cut short: it has only {size} bytes")
    length = int.from_bytes(prefix, "little")
    if length > MAX_HEADER_BYTES:
        raise FormatError(f"it is not a safetensors file: it starts with {prefix!r}")
    base = 8 + length
    if base > size:
        raise FormatError(f"it is cut short: it has {size:,} bytes, and its header needs {base:,}")
    text = file.read(8, length).tobytes()
    checksum = checksums.of_header(text)
    header = json_object(text, "its header")
    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise FormatError(f"its {METADATA} should map names to strings, but is {metadata!r:.80}")
    listed = metadata.pop(checksums.KEY, "").split()[1:]
    sums = dict(zip(header, listed, strict=False)) if checksum else {}

    found, spans = Contents({}, metadata, {}, {}, checksum), []
    for name, description in header.items():
        spec, start, end = _described(name, description)
        spans.append((start, end, name))
        code = description["dtype"]
        if code not in _DTYPES:
            found.unreadable[name] = f"{name!r} has the dtype {code!r:.40}" + (
                ", which tensors do not have: ab.load converts it with cast=True"
                if code in _FLOAT8
                else f"; those of tensors are {', '.join(_DTYPES)}"
            )
        if spec is not None:
            read = functools.partial(_read, file, base + start, name, spec, sums.get(name))
            if code in _FLOAT8:
                read = functools.partial(_widened, read, _FLOAT8[code])
                found.widened[name] = Entry(TensorSpec(spec.shape, dt.float32), read)
            else:
                found.entries[name] = Entry(spec, read)
    _check_spans(spans, base, size)
    return found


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
    """A tensor's spec, or None if its dtype is unknown, and its offsets. float8 counts as uint8."""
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
    if code not in _DTYPES and code not in _FLOAT8:
        if end < start:
            raise FormatError(f"{name!r} ends at {end:,}, before its start at {start:,}")
        return None, start, end
    try:
        spec = TensorSpec(shape, _DTYPES.get(code, dt.uint8))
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


def _read(file: File, offset: int, name: str, spec: TensorSpec, checksum: str | None) -> HostArray:
    raw = file.read(offset, byte_count(spec))
    if checksum is None or checksums.of([raw.data]) != checksum:
        file.check_unchanged()
        if checksum is not None:
            raise FormatError(
                f"{name!r} does not match its checksum: the file is damaged, or has changed since "
                "it was opened. Restore it from a copy; ab.CheckpointReader still reads the "
                "tensors that are whole."
            )
    if spec.dtype is dt.bool:
        np.minimum(raw, 1, out=raw)  # Backends disagree about any other byte.
    return _little_endian(raw.view(spec.dtype.numpy).reshape(spec.shape))


def _widened(read: Callable[[], HostArray], float8: str) -> HostArray:
    import ml_dtypes

    narrow: HostArray = read().view(getattr(ml_dtypes, float8))
    return narrow.astype(np.float32)


def _little_endian(array: HostArray) -> HostArray:
    """`array` in the byte order of files if it is in the machine's, and the other way round."""
    return array if sys.byteorder == "little" else array.byteswap()
