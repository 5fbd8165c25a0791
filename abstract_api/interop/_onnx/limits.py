"""The limits on a model, which docs/reference/file-formats.md states."""

from __future__ import annotations

import math
from collections.abc import Sequence

from abstract_api._core.dims import Size
from abstract_api.errors import FormatError

NEWEST_OPSET = 29
MAX_FILE_BYTES = 2**31
MAX_NODES = 2**19
"""With each function counted at each use."""
MAX_OPERANDS = 2**23
MAX_DEPTH = 32
"""Of subgraphs and functions within each other."""
MAX_RANK = 32
MAX_ELEMENTS = 2**33
MAX_SPARSE_ELEMENTS = 2**28
"""Of all sparse tensors together, whose dense size the file's size does not bound."""


def declared_count(what: str, shape: Sequence[int]) -> int:
    """The number of elements of a declared shape, which must be within the limits."""
    if len(shape) > MAX_RANK:
        raise FormatError(f"{what} has over {MAX_RANK} axes, the limit")
    if min(shape, default=0) < 0:
        raise FormatError(f"{what} has a negative size: {list(shape)}")
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise FormatError(
            f"{what} has the shape {list(shape)}, and the limit is {MAX_ELEMENTS:,} elements"
        )
    return math.prod(shape)


def check_size(shape: Sequence[Size]) -> None:
    """Raise if a shape that the model has computed is past the limit on declared ones."""
    if math.prod(n for n in shape if isinstance(n, int)) > MAX_ELEMENTS:
        raise FormatError(
            f"the model asks for the shape {list(shape)}, "
            f"and the limit is {MAX_ELEMENTS:,} elements"
        )
