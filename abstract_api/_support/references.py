"""Counting the references to an array, to learn that no one else would see a write to it.

Only what a container or an attribute holds is counted. The count for a local variable is of no
use: Python 3.14 leaves some references out of it, and a debugger adds its own.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

first = operator.itemgetter(0)


def _count(get: Callable[[Any], object], holder: Any) -> int:
    return sys.getrefcount(get(holder)) - 1  # Less the one that `get` returned.


def _can_count() -> bool:
    # Without the GIL, a count is read in two parts, which another thread may change in between.
    if sys.implementation.name != "cpython" or not getattr(sys, "_is_gil_enabled", lambda: True)():
        return False
    return [_count(first, [object()] * n) for n in (1, 2)] == [1, 2]


_CAN_COUNT = _can_count()


def count_references(get: Callable[[Any], object], holder: Any) -> int | None:
    """How many references there are to `get(holder)`, with that of `holder`. None if unsure.

    So 1 means that nothing but `holder` has it. `get` reads an item or an attribute.
    """
    return _count(get, holder) if _CAN_COUNT else None
