"""Laying out a table as plain text."""

from __future__ import annotations

import io
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from abstract_api._support.printable import printable


def in_columns(
    headings: Sequence[str], rows: Iterable[Sequence[str]], figures: Collection[str]
) -> list[str]:
    """The lines of a table. The columns named in `figures` are set flush right."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(name, justify="right" if name in figures else "left") for name in headings]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    text = io.StringIO()
    options: dict[str, Any] = {"markup": False, "emoji": False, "force_jupyter": False}
    Console(file=text, width=10_000, color_system=None, **options).print(table)
    return [line.rstrip() for line in text.getvalue().splitlines()]
