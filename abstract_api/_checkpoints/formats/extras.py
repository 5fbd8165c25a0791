"""What a tree has and safetensors has no place for, kept as JSON under one key of the metadata."""

from __future__ import annotations

import json
from typing import NamedTuple

from abstract_api._checkpoints.formats.safetensors_format import json_object
from abstract_api.errors import FormatError

KEY = "abstract_api"


class Extras(NamedTuple):
    """The leaves that have no bytes of their own in the file."""

    tied: dict[str, str]
    """For each alias of a tensor, the name that it is stored under."""
    strings: dict[str, str]

    def as_metadata(self) -> dict[str, str]:
        """The entries to add to a file's metadata."""
        return {KEY: json.dumps(self._asdict())} if any(self) else {}


def extras_from(text: str) -> Extras:
    """The extras that `as_metadata` stored."""
    subject = f"its metadata {KEY!r}"
    stored = json_object(text, subject)
    tables = [stored.get(field, {}) for field in Extras._fields]
    for table in tables:
        if not isinstance(table, dict) or not all(isinstance(v, str) for v in table.values()):
            raise FormatError(f"{subject} should map names to strings, but has {table!r:.80}")
    return Extras(*tables)
