"""Writing to an array that shares its memory with nothing."""

from typing import Any

from abstract_api.backend import KernelTable

IN_PLACE = KernelTable()


def is_exclusive(native: Any) -> bool:
    """Whether no other array or owner reaches the memory of `native`."""
    return False
