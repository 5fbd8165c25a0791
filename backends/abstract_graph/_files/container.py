"""The bytes of a graph file: an uncompressed zip of a JSON document and the constants."""

from __future__ import annotations

import errno
import json
import math
import os
import re
import sys
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, NoReturn

import numpy as np

from abstract_api import TensorSpec
from abstract_api.backend import HostArray, read_only
from abstract_api.errors import FormatError
from abstract_graph._files import limits

DOCUMENT, CONSTANTS = "graph.json", "constants.bin"
_MAGIC = b"PK\x03\x04"
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_STRING = re.compile(rb'"[^"]*"')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_CHUNK = 2**20


def to_json(document: object) -> bytes:
    """A document as it is stored."""
    # JSON's own escapes would join two lone surrogates into another character.
    text = json.dumps(document, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.encode(errors="surrogatepass")


def from_json(data: bytes) -> Any:
    """The document in `data`. Its depth is checked first, because the parser recurses."""
    limits.check(len(data), limits.DOCUMENT_BYTES, f"the size of {DOCUMENT} in bytes")
    steps = _STRING.sub(b"", _ESCAPE.sub(b"", data)).translate(_AS_STEPS, _NOT_BRACKETS)
    depths = np.frombuffer(steps, np.int8).cumsum(dtype=np.int32)
    limits.check(int(depths.max(initial=0)), limits.JSON_DEPTH, "the nesting of the JSON")

    def refuse(name: str) -> NoReturn:
        raise ValueError(f"{name} is not a number")

    try:
        return json.loads(data.decode(errors="surrogatepass"), parse_constant=refuse)
    except ValueError as error:
        raise FormatError(f"{DOCUMENT} is not valid JSON: {error}") from None


def write(file: IO[bytes], document: bytes, arrays: Sequence[HostArray]) -> None:
    """Write a zip whose bytes depend on nothing but its contents."""

    def member(name: str, size: int) -> zipfile.ZipInfo:
        info = zipfile.ZipInfo(name)
        info.create_system, info.external_attr, info.file_size = 3, 0o644 << 16, size
        return info

    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(member(DOCUMENT, len(document)), document)
        size = sum(x.nbytes for x in arrays)
        with archive.open(member(CONSTANTS, size), "w") as stream:
            for array in arrays:
                stream.write(_little_endian(array).ravel().view(np.uint8).data)
        if (written := archive.getinfo(CONSTANTS).file_size) != size:
            raise OSError(errno.EIO, f"wrote {written:,} bytes of constants, and not {size:,}")


def _little_endian(array: HostArray) -> HostArray:
    """`array` in the byte order of files if it is in the machine's, and the other way round."""
    return array if sys.byteorder == "little" else array.byteswap()


class Archive:
    """A graph file that is open for reading. Each member is held against its checksum."""

    def __init__(self, file: IO[bytes]) -> None:
        start = file.read(len(_MAGIC))
        if not _MAGIC.startswith(start):
            raise FormatError(f"it is not a graph file: it starts with {start!r}")
        self._size = file.seek(0, os.SEEK_END)
        with _corruption("it is cut short or corrupt"):
            self._zip = zipfile.ZipFile(file)

    def document(self) -> Any:
        """The parsed document."""
        info = self._member(DOCUMENT)
        limits.check(info.file_size, limits.DOCUMENT_BYTES, f"the size of {DOCUMENT} in bytes")
        with _corruption(f"{DOCUMENT} is corrupt"):
            data = self._zip.read(info)
        return from_json(data)

    def arrays(self, specs: Sequence[TensorSpec]) -> list[HostArray]:
        """The constants, which must fill their member exactly."""
        info = self._member(CONSTANTS)
        declared = sum(math.prod(s.shape) * s.dtype.bits // 8 for s in specs)
        if declared != info.file_size:
            raise FormatError(
                f"the constants are declared as {declared:,} bytes, "
                f"but {CONSTANTS} has {info.file_size:,}"
            )
        with _corruption(f"{CONSTANTS} is corrupt"), self._zip.open(info) as stream:
            return [_read_array(stream, spec) for spec in specs]

    def _member(self, name: str) -> zipfile.ZipInfo:
        if name not in self._zip.namelist():
            raise FormatError(f"it is corrupt, or a zip of something else: it has no {name}")
        info = self._zip.getinfo(name)
        if info.compress_type != zipfile.ZIP_STORED:
            raise FormatError(f"{name} is compressed or corrupt; a graph file stores it as it is")
        if not info.file_size == info.compress_size <= self._size:
            raise FormatError(
                f"it is corrupt: {name} is declared as {info.file_size:,} bytes, stored in "
                f"{info.compress_size:,}, in a file of {self._size:,}"
            )
        return info


def _read_array(stream: IO[bytes], spec: TensorSpec) -> HostArray:
    array = np.empty(spec.shape, spec.dtype.numpy)
    raw = array.reshape(-1).view(np.uint8)
    for start in range(0, raw.size, _CHUNK):
        part = raw[start : start + _CHUNK]
        part.data[:] = stream.read(part.size)
    if array.dtype == np.bool_:
        np.minimum(raw, 1, out=raw)  # Backends disagree about any other byte.
    return read_only(_little_endian(array))


@contextmanager
def _corruption(fault: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, EOFError, OverflowError, RuntimeError, ValueError) as error:
        raise FormatError(f"{fault} ({str(error) or 'it ends early'})") from None
    except OSError as error:
        if error.errno != errno.EINVAL:  # That is a seek to where no file can be.
            raise
        raise FormatError(f"{fault} (an offset is out of range)") from None
