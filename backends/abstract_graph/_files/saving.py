"""Saving a function to a path or to bytes, and loading one as an instance of `kind`."""

from __future__ import annotations

import io
import os
from typing import IO

from abstract_api.backend import OPS, HostArray
from abstract_api.backend.tracing import printable, replacing
from abstract_api.errors import ArgumentError, Error, FormatError
from abstract_graph._files import container
from abstract_graph._files.reader import read_document, version_of
from abstract_graph._files.writer import write_document
from abstract_graph._function import RecordedFunction


def save(
    function: RecordedFunction, path: str | os.PathLike[str], kind: type[RecordedFunction]
) -> None:
    """Write `function` to `path`, or else leave what is there."""
    name = _file_name(path)
    data, arrays = _contents(function, kind, repr(name))
    with replacing(name) as file:
        container.write(file, data, arrays)


def to_bytes(function: RecordedFunction, kind: type[RecordedFunction], flat: bool) -> bytes:
    """The contents of the file that `save` would write."""
    file = io.BytesIO()
    container.write(file, *_contents(function, kind, "bytes", flat))
    return file.getvalue()


def _contents(
    function: RecordedFunction, kind: type[RecordedFunction], target: str, flat: bool = False
) -> tuple[bytes, list[HostArray]]:
    try:
        document, arrays = write_document(function, flat)
        data = container.to_json(document)
        del document  # It is ten times the size of its text.
        # Reading it back is the one sure way to refuse what `load` would.
        _check_alike(function, read_document(container.from_json(data), lambda specs: arrays, kind))
    except Error as error:
        raise FormatError(
            printable(f"cannot save {function.name!r} to {target}: {error}")
        ) from None
    return data, arrays


def _check_alike(function: RecordedFunction, stored: RecordedFunction) -> None:
    """A file has no inferred specs, so a constant of a wrong dtype would change them silently."""
    for ours, theirs in zip(function.operations, stored.operations, strict=True):
        for spec, found in zip(ours.output_specs, theirs.output_specs, strict=True):
            if spec.dtype is not found.dtype or (
                ours.signature.op is OPS["constant"] and spec != found
            ):
                raise FormatError(f"{ours.name} is {spec}, but would load as {found}")


def load(
    path: str | os.PathLike[str], kind: type[RecordedFunction]
) -> tuple[RecordedFunction, int]:
    """The function in a file, and the version of the file's format."""
    name = _file_name(path)
    with open(name, "rb") as file:
        return _read(file, kind, repr(name))


def from_bytes(data: bytes, kind: type[RecordedFunction]) -> RecordedFunction:
    """The function in the contents of a file."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise ArgumentError(f"function_from_bytes takes bytes, not {data!r:.80}")
    return _read(io.BytesIO(data), kind, "these bytes")[0]


def _read(
    file: IO[bytes], kind: type[RecordedFunction], source: str
) -> tuple[RecordedFunction, int]:
    try:
        archive = container.Archive(file)
        document = archive.document()
        version = version_of(document)
        return read_document(document, archive.arrays, kind), version
    except FormatError as error:
        raise FormatError(printable(f"cannot load {source}: {error}")) from None


def _file_name(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"a path is a str or an os.PathLike, not {path!r:.80}")
    name = os.path.expanduser(os.fsdecode(path))
    if "://" in name:
        raise ArgumentError("a graph file has a local path, not a URL: copy it with fsspec")
    return name
