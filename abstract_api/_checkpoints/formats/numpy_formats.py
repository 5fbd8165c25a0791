"""NumPy's formats: .npy, and .npz, which is a zip of those. Nothing is ever unpickled."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from abstract_api._checkpoints.formats.entries import Contents, Entry
from abstract_api._checkpoints.formats.layout import PICKLE
from abstract_api._checkpoints.storage.files import CHUNK, Cursor, File
from abstract_api._core.dtypes import as_dtype
from abstract_api._core.host import HostArray
from abstract_api._core.specs import TensorSpec, byte_count
from abstract_api.errors import DTypeError, FormatError, UnsupportedError

_LISTING, _END, _END_BYTES = b"PK\x01\x02", b"PK\x05\x06", 22
_METHODS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED
_MANY = 0xFFFF
"""The count of members in a zip that gives the real one elsewhere."""
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


def of_npy(file: File) -> Contents:
    """Read the header. The array has the empty name, as does a tensor that is saved on its own."""
    stream = io.BufferedReader(Cursor(file), 128)  # A usual header has 128 bytes.
    try:
        with _damage("it is cut short or corrupt"):
            spec, dtype, transposed = _header("its array", stream, file.size)
    except UnsupportedError as error:
        return Contents({}, {}, {"": str(error)}, {})

    def read() -> HostArray:
        raw = file.read(file.size - byte_count(spec), byte_count(spec))
        file.check_unchanged()
        return _native(raw.view(dtype).reshape(spec.shape, order="F" if transposed else "C"))

    return Contents({"": Entry(spec, read)}, {}, {}, {})


def of_npz(file: File) -> Contents:
    """Read the header of each array. The entries read from `file` later."""
    archive = _Archive(file)
    members = archive.sizes()
    if any(member.endswith(".pkl") for member, _ in members):
        raise FormatError(PICKLE)
    if any(member == "graph.json" for member, _ in members):
        raise FormatError("it is a graph file, not a checkpoint: use ab.load_function")
    entries, unreadable = {}, {}
    for member, size in members:
        name = member.removesuffix(".npy")
        if name == member:
            raise FormatError(f"it is a zip, but not an .npz file: it holds {member!r}")
        if name in entries or name in unreadable:
            raise FormatError(f"it has {name!r} more than once")
        with archive.member(name) as stream:
            try:
                spec, _, _ = _header(repr(name), stream, size)
                entries[name] = Entry(spec, functools.partial(_read, archive, name))
            except UnsupportedError as error:
                unreadable[name] = str(error)
                # Read to the end, so that the CRC shows whether the odd dtype is damage.
                while stream.read(CHUNK):
                    pass
    return Contents(entries, {}, unreadable, {})


class _Archive:
    """A zip that any number of threads, signal handlers and forked processes may read at once."""

    def __init__(self, file: File) -> None:
        self._file = file
        # A ZipFile has an offset and a lock, so each read borrows one that no other is using.
        self._idle = [self._opened()]

    def _opened(self) -> zipfile.ZipFile:
        with _damage("it is cut short or corrupt"):
            return zipfile.ZipFile(Cursor(self._file))

    def sizes(self) -> list[tuple[str, int]]:
        """The name and the size of each member."""
        infos = self._idle[0].infolist()
        # zipfile does not count, and one wrong length in its directory hides all later members.
        length = min(self._file.size, _END_BYTES + len(self._idle[0].comment))
        end = self._file.read(self._file.size - length, length).tobytes()
        count = int.from_bytes(end[10:12], "little")
        if end.startswith(_END) and count not in (len(infos), _MANY):
            raise FormatError(f"it is corrupt: it lists {len(infos):,} of its {count:,} members")
        if any(_LISTING in info.comment + info.extra for info in infos):
            raise FormatError("it is corrupt: one entry of its directory runs into the next")
        if any(info.compress_type not in _METHODS for info in infos):
            raise FormatError("it is corrupt, or not compressed as np.savez_compressed does it")
        return [(info.filename, info.file_size) for info in infos]

    @contextlib.contextmanager
    def member(self, name: str) -> Iterator[IO[bytes]]:
        """The .npy file of an array. Reading its last byte checks its CRC."""
        try:
            archive = self._idle.pop()
        except IndexError:
            archive = self._opened()
            self._file.check_unchanged()
        with _damage(f"{name!r} is corrupt"), archive.open(f"{name}.npy") as stream:
            yield stream
        self._idle.append(archive)


def _header(subject: str, stream: IO[bytes], size: int) -> tuple[TensorSpec, np.dtype[Any], bool]:
    """The spec of an .npy file of `size` bytes, its dtype, and whether it is in Fortran's order."""
    first = npy.read_magic(stream) == (1, 0)
    read = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
    shape, transposed, dtype = read(stream)
    if dtype.hasobject:
        raise FormatError(
            f"{subject} holds pickled Python objects, and loading those can run any code. If you "
            "trust the file, read it with np.load(path, allow_pickle=True) and give the arrays to "
            "ab.save."
        )
    try:
        spec = TensorSpec(shape, as_dtype(dtype))
    except DTypeError as error:
        raise UnsupportedError(f"{subject}: {error}") from None
    if (stored := size - stream.tell()) != byte_count(spec):
        raise FormatError(f"{subject} is {spec}, of {byte_count(spec):,} bytes, but has {stored:,}")
    return spec, dtype, transposed


def _read(archive: _Archive, name: str) -> HostArray:
    with archive.member(name) as stream:
        return _native(npy.read_array(stream, allow_pickle=False))


def _native(array: HostArray) -> HostArray:
    if not array.dtype.isnative:
        array = array.byteswap(inplace=True).view(array.dtype.newbyteorder())
    return array.view(np.uint8).astype(np.bool_) if array.dtype == np.bool_ else array


@contextlib.contextmanager
def _damage(fault: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise FormatError(f"{fault} ({str(error) or 'it ends early'})") from None
    except OSError as error:
        if error.errno != errno.EINVAL:  # EINVAL comes from a seek to an invalid offset.
            raise
        raise FormatError(f"{fault} (an offset is out of range)") from None
