"""The checksums of a safetensors file that we write: CRC-32s, under one key of its metadata.

    {"__metadata__":{"abstract_api.crc32" :"<of the rest of the header> <of each tensor>...",

A program that saves the file again may change the tensors and carry the metadata along. So the
checksums count only in a header that opens with exactly these bytes: no JSON writer puts that one
space before the colon.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable
from typing import Any

from abstract_api.errors import FormatError

KEY = "abstract_api.crc32"
_OPENING = b'{"__metadata__":{"%s" :"' % KEY.encode()
_DIGITS = 8


def of(chunks: Iterable[bytes | memoryview]) -> str:
    """The checksum of these bytes."""
    crc = 0
    for chunk in chunks:
        crc = zlib.crc32(chunk, crc)
    return f"{crc:08x}"


def sealed(header: dict[str, Any]) -> tuple[bytes, str]:
    """The padded text and the checksum of a header whose metadata is first, and starts with KEY."""
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    rest = text.removeprefix(_OPENING.replace(b" ", b""))
    rest += b" " * (-(len(_OPENING) + _DIGITS + len(rest)) % 8)
    checksum = of([rest])
    return _OPENING + checksum.encode() + rest, checksum


def of_header(text: bytes) -> str | None:
    """The checksum of a header that `sealed` gave, or None for another program's."""
    start = len(_OPENING)
    checksum = of([text[start + _DIGITS :]])
    matches = text[start : start + _DIGITS] == checksum.encode()
    # Our header has both the opening and a matching checksum. Only damage leaves just one.
    if matches != text.startswith(_OPENING):
        raise FormatError(
            "its header does not match its checksum: the file is damaged. Restore it from a copy."
        )
    return checksum if matches else None
