"""NumPy's .npz format: a zip of .npy files. Nothing in it is ever unpickled."""

from __future__ import annotations

import contextlib
import errno
import functools
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.lib import format as npy

from abstract_api._checkpoints.entries import Contents, Entry, byte_count
from abstract_api._checkpoints.layout import PICKLE
from abstract_api._core.dtypes import as_dtype
from abstract_api._core.host import HostArray
from abstract_api._core.specs import TensorSpec
from abstract_api.errors import DTypeError, FormatError, UnsupportedError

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


def contents(file: IO[bytes]) -> Contents:
    """Read the header of each array. The entries read from `file` later."""
    with _damage("it is cut short or corrupt"):
        archive = zipfile.ZipFile(file)
    members = archive.namelist()
    if any(member.endswith(".pkl") for member in members):
        raise FormatError(PICKLE)
    if "graph.json" in members:
        raise FormatError("it is a graph file, not a checkpoint: use ab.load_function")
    entries, unreadable = {}, {}
    for member in members:
        name = member.removesuffix(".npy")
        if name == member:
            raise FormatError(f"it is a zip, but not an .npz file: it holds {member!r}")
        if name in entries or name in unreadable:
            raise FormatError(f"it has {name!r} more than once")
        try:
            entries[name] = Entry(_spec(archive, name), functools.partial(_read, archive, name))
        except UnsupportedError as error:
            unreadable[name] = str(error)
    return Contents(entries, {}, unreadable)


def _spec(archive: zipfile.ZipFile, name: str) -> TensorSpec:
    with _damage(f"{name!r} is corrupt"), archive.open(f"{name}.npy") as stream:
        first = npy.read_magic(stream) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(
            stream
        )
        stored = archive.getinfo(f"{name}.npy").file_size - stream.tell()
        if dtype.hasobject:
            raise FormatError(
                f"{name!r} holds pickled Python objects, and loading those can run any code. If "
                "you trust the file, read it with np.load(path, allow_pickle=True) and give the "
                "arrays to ab.save."
            )
        try:
            spec = TensorSpec(shape, as_dtype(dtype))
        except DTypeError as error:
            raise UnsupportedError(f"{name!r}: {error}") from None
    if stored != byte_count(spec):
        raise FormatError(f"{name!r} is {spec}, of {byte_count(spec):,} bytes, but has {stored:,}")
    return spec


def _read(archive: zipfile.ZipFile, name: str) -> HostArray:
    with _damage(f"{name!r} is corrupt"), archive.open(f"{name}.npy") as stream:
        array: HostArray = npy.read_array(stream, allow_pickle=False)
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
        if error.errno != errno.EINVAL:  # That is a seek to where no file can be.
            raise
        raise FormatError(f"{fault} (an offset is out of range)") from None
