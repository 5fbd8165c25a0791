"""The leaves of a batch of data, which may hold more than a tensor can."""

from __future__ import annotations

from typing import TypeGuard

import numpy as np

from abstract_api import tree
from abstract_api._core.dims import Dim
from abstract_api._core.host import HostArray, is_array


def is_not_numeric(leaf: object) -> TypeGuard[HostArray]:
    """Whether `leaf` is a NumPy array of text, dates or objects, such as the names of files."""
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSUTMm"


def is_number(leaf: object) -> bool:
    """Whether `leaf` is a Python or NumPy number, or a symbolic size."""
    return isinstance(leaf, int | float | complex | np.number | np.bool_ | Dim)


def is_tree(x: object) -> bool:
    """Whether `x` is a container, and not one operand, which a nested list of numbers is.

    A tuple is a container, as one dtype for `(count, loss)` would round the count.
    """
    if type(x) is list:
        return any(is_tree(item) if type(item) is list else not is_number(item) for item in x)
    return not is_array(x) and not tree.structure(x).is_leaf()
