"""Replacing a file all at once."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import IO

from abstract_api.errors import ArgumentError


@contextlib.contextmanager
def replacing(path: str, tag: str = "", *, follow_link: bool = True) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` if the block succeeds, and else is removed.

    As with `open`, an existing file keeps its permissions, and a link is followed; without
    `follow_link`, the link itself is replaced. A killed process leaves `.{tag}{16 hex digits}.tmp`
    behind, which a later one can know by its tag.
    """
    path = os.path.expanduser(path)
    target = os.path.realpath(path) if follow_link else path
    folder = os.path.dirname(target) or "."
    old = os.stat(target) if os.path.exists(target) else None
    if old and not stat.S_ISREG(old.st_mode):
        raise ArgumentError(f"cannot save to {path!r}: it exists, and is not a regular file")
    temporary = os.path.join(folder, f".{tag}{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if old:
                os.chmod(temporary, stat.S_IMODE(old.st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.filename == temporary:
            error.filename = path
        raise
    sync_folder(folder)


def sync_folder(folder: str) -> None:
    """Make a change of the names in `folder` last. Not every system can be asked for that."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
