"""Tensors that are stored in pieces, each in the file of the rank that held it.

A piece is a run of the flattened tensor, stored as `name[start:stop]`. The index has the shapes.
"""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from abstract_api._checkpoints.formats.entries import Contents, Entry
from abstract_api._core.host import HostArray
from abstract_api._core.specs import TensorSpec
from abstract_api.errors import FormatError, ShapeError

_PIECE = re.compile(r"(.*)\[([0-9]{1,20}):([0-9]{1,20})\]", re.DOTALL)


class _Piece(NamedTuple):
    start: int
    stop: int
    entry: Entry


def piece_name(name: str, start: int, stop: int) -> str:
    """What a run of a flattened tensor is stored as."""
    return f"{name}[{start}:{stop}]"


def joined(shapes: Mapping[str, Sequence[int]], files: Sequence[Contents]) -> Contents:
    """The contents of all files, with the tensors that have these `shapes` shown whole."""
    found = Contents({}, {}, {}, {})
    pieces: defaultdict[str, list[_Piece]] = defaultdict(list)
    for file in files:
        found.metadata.update(file.metadata)
        found.unreadable.update(file.unreadable)
        for key, entry in file.entries.items():
            if (match := _PIECE.fullmatch(key)) and match[1] in shapes:
                pieces[match[1]].append(_Piece(int(match[2]), int(match[3]), entry))
            elif key in shapes or found.entries.setdefault(key, entry) is not entry:
                raise FormatError(f"{key!r} is stored more than once")
    for name, shape in shapes.items():
        found.entries[name] = _whole(name, shape, sorted(pieces[name], key=lambda p: p[:2]))
    return found


def _whole(name: str, shape: Sequence[int], pieces: list[_Piece]) -> Entry:
    if not pieces:
        raise FormatError(f"no file has a piece of {name!r}")
    dtype, reached = pieces[0].entry.spec.dtype, 0
    for start, stop, entry in pieces:
        if start != reached or entry.spec.shape != (stop - start,) or entry.spec.dtype is not dtype:
            raise FormatError(
                f"{piece_name(name, start, stop)!r}, a {entry.spec}, does not continue the "
                f"{reached:,} elements of {dtype} before it"
            )
        reached = stop
    try:
        spec = TensorSpec(shape, dtype)
    except ShapeError as error:
        raise FormatError(f"{name!r}: {error}") from None
    if reached != math.prod(shape):
        raise FormatError(f"{name!r} is {spec}, but its pieces have {reached:,} elements")
    read_span = functools.partial(_read_span, pieces, dtype.numpy)
    return Entry(spec, lambda: read_span(0, reached).reshape(spec.shape), read_span)


def _read_span(
    pieces: list[_Piece], dtype: np.dtype[np.generic], start: int, stop: int
) -> HostArray:
    """A run of the flattened tensor. A piece is read whole, for its checksum, or not at all."""
    run = np.empty(stop - start, dtype)
    for piece in pieces:
        first, last = max(start, piece.start), min(stop, piece.stop)
        if first < last:
            within = slice(first - piece.start, last - piece.start)
            run[first - start : last - start] = piece.entry.read()[within]
    return run
