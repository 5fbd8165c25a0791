"""Where the library keeps what it can make again."""

from __future__ import annotations

import os
from pathlib import Path


def cache_folder(name: str) -> Path | None:
    """This user's folder of that name, which is made if need be. None if caching is off.

    It is in `$ABSTRACT_API_CACHE`, or else in `abstract_api` in the user's cache. An empty
    `ABSTRACT_API_CACHE` turns caching off. It may raise OSError.
    """
    chosen = os.environ.get("ABSTRACT_API_CACHE")
    if chosen == "":
        return None
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.path.expanduser(chosen) if chosen else Path(base, "abstract_api"), name)
    if not chosen and not folder.is_absolute():  # The user has no home.
        return None
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder
