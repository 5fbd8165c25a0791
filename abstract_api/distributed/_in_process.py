"""What each collective means, written for tensors that are all in this process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api.errors import ArgumentError, BackendError, ShapeError

COMBINERS: Mapping[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": xp.add,
    "mean": xp.add,
    "prod": xp.multiply,
    "min": xp.minimum,
    "max": xp.maximum,
}


def combined(parts: Sequence[Tensor], op: str) -> Tensor:
    """The reduction of the parts in their order, on the device of the first.

    16-bit floats go by way of float32, so that the result is rounded only once.
    """
    dtype, device = parts[0].dtype, parts[0].device
    working = dt.float32 if dtype in dt.HALF else dtype
    operands = (xp.astype(x.to_device(device), working, copy=False) for x in parts)
    total = functools.reduce(COMBINERS[op], operands)
    return xp.astype(total / len(parts) if op == "mean" else total, dtype, copy=False)


def check_size(name: str, traced: int, actual: int) -> None:
    """Raise unless the group is as large as it was when the result's shape was inferred."""
    if traced != actual:
        raise ShapeError(
            f"{name} was traced for {traced} rank{'s' * (traced != 1)}, but runs on {actual}. "
            "Trace it again with this group."
        )


def check_root(root: int, size: int) -> None:
    """Raise unless `root` is one of `size` ranks."""
    if not 0 <= root < size:
        raise ArgumentError(f"broadcast: `root` must be a rank from 0 to {size - 1}, not {root}")


def _copy(value: Tensor, beside: Tensor) -> Tensor:
    # Compiled code writes over a result, and memory from another backend is only borrowed.
    return xp.asarray(value.to_device(beside.device), copy=True)


def all_reduce(parts: Sequence[Tensor], *, op: str, **_: Any) -> list[Tensor]:
    total = combined(parts, op)
    return [_copy(total, part) for part in parts]


def all_gather(parts: Sequence[Tensor], *, axis: int, size: int, **_: Any) -> list[Tensor]:
    check_size("all_gather", size, len(parts))
    whole = xp.concat([part.to_device(parts[0].device) for part in parts], axis=axis)
    return [_copy(whole, part) for part in parts]


def reduce_scatter(
    parts: Sequence[Tensor], *, op: str, axis: int, size: int, **_: Any
) -> list[Tensor]:
    check_size("reduce_scatter", size, len(parts))
    return list(map(_copy, xp.split(combined(parts, op), size, axis=axis), parts))


def all_to_all(
    parts: Sequence[Tensor], *, split_axis: int, concat_axis: int, size: int, **_: Any
) -> list[Tensor]:
    check_size("all_to_all", size, len(parts))
    sent = [xp.split(part, size, axis=split_axis) for part in parts]
    return [
        xp.concat([pieces[rank].to_device(part.device) for pieces in sent], axis=concat_axis)
        for rank, part in enumerate(parts)
    ]


def broadcast(parts: Sequence[Tensor], *, root: int, **_: Any) -> list[Tensor]:
    check_root(root, len(parts))
    return [_copy(parts[root], part) for part in parts]


def same_lanes(parts: Sequence[Tensor], **_: Any) -> list[Tensor]:
    for rank, mask in enumerate(parts[1:], 1):
        if (lanes := np.argwhere(np.asarray(mask) != np.asarray(parts[0]))).size:
            raise BackendError(
                f"vmap: in lane {', '.join(map(str, lanes[0]))}, ranks 0 and {rank} go different "
                "ways at a cond or while_loop that holds a collective. Agree on the predicate "
                "with all_reduce first, or move the collective out."
            )
    return [_copy(part, part) for part in parts]


def rank(parts: Sequence[Tensor], *, size: int | None, **_: Any) -> list[Tensor]:
    check_size("rank", size or len(parts), len(parts))
    return [xp.asarray(i, dtype=dt.int64, device=part.device) for i, part in enumerate(parts)]
