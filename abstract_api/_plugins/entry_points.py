"""Finding the entry points in the group `abstract_api`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

GROUP = "abstract_api"
_OWN_DISTRIBUTION = "abstract-tensor-api"
_PREFIX = f"{_OWN_DISTRIBUTION.replace('-', '_')}-"


class Entry(NamedTuple):
    """An entry point, and the distribution that it comes from."""

    provider: str
    name: str
    load: Callable[[], Any]


def own_entries() -> list[Entry]:
    """Those of this distribution, if it is installed in a plain folder, and otherwise none.

    `importlib.metadata` is slow to import and opens every distribution, so this reads the file.
    """
    for folder in sys.path:
        try:
            for name in os.listdir(folder or "."):
                if name.startswith(_PREFIX) and name.endswith(".dist-info"):
                    return _read(os.path.join(folder, name, "entry_points.txt"))
        except (OSError, TypeError, ValueError):
            continue
    return []


def _read(path: str) -> list[Entry]:
    with open(path, encoding="utf-8") as file:
        section = file.read().partition(f"[{GROUP}]")[2].partition("[")[0]
    pairs = sorted(line.replace(" ", "").split("=") for line in section.splitlines() if line)
    return [
        Entry(_OWN_DISTRIBUTION, name, functools.partial(importlib.import_module, module))
        for name, module in pairs
    ]


@functools.cache
def has_others() -> bool:
    """Whether another distribution may have a plugin. It is far quicker than `all_entries`."""
    for folder in sys.path:
        try:
            names = os.listdir(folder or ".")
        except NotADirectoryError:
            return True  # Only importlib.metadata can look into an archive.
        except (OSError, TypeError, ValueError):
            continue
        for name in names:
            if name.lower().endswith((".dist-info", "egg-info")) and not name.startswith(_PREFIX):
                path = os.path.join(folder, name, "entry_points.txt")
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    if f"[{GROUP}]".encode() in file.read():
                        return True
    return False


def all_entries() -> tuple[list[Entry], list[str]]:
    """Every one, ours first and then by name, and the distributions whose lists are malformed."""
    from importlib.metadata import distributions

    found: dict[tuple[str, str], Entry] = {}
    malformed = []
    for distribution in distributions():
        # Parsing only the files that mention us is quicker, and survives others' broken ones.
        if f"[{GROUP}]" not in (distribution.read_text("entry_points.txt") or ""):
            continue
        provider = str(distribution.name)
        try:
            for entry in distribution.entry_points.select(group=GROUP):
                found.setdefault((provider, entry.name), Entry(provider, entry.name, entry.load))
        except (TypeError, ValueError):
            malformed.append(provider)
    order = sorted(found, key=lambda key: (key[0] != _OWN_DISTRIBUTION, key))
    return [found[key] for key in order], malformed
