"""One checkpoint for all ranks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from abstract_api import errors, tree as trees
from abstract_api._array.tensor import Tensor
from abstract_api._checkpoints import saving
from abstract_api._checkpoints.storage.paths import Options, Path
from abstract_api._parallel.context import ParallelContext
from abstract_api._parallel.handles import unpack_parts
from abstract_api._transforms.jit.signals import before_due_signals
from abstract_api.distributed._state import host_group
from abstract_api.rtti import isa


@before_due_signals
def save(
    path: Path,
    tree: Any,
    *,
    max_shard_bytes: int | None = None,
    metadata: Mapping[str, str] | None = None,
    storage_options: Options = None,
    group: Any = None,
) -> None:
    """`ab.save` of rank 0's tree. Every rank calls it, and waits until the checkpoint is whole.

    If the write fails, every rank raises. Of a packed tensor, the first part is saved, and
    parts of different shapes are refused. Nothing records the number of ranks, so `ab.load`
    resumes under any.
    """
    ranks = host_group("save", group)
    ranks.share("save", None)  # A slower rank may still be reading the last checkpoint.
    if ranks.rank == 0:
        try:
            saving.save(
                path,
                _first_parts(tree),
                max_shard_bytes=max_shard_bytes,
                metadata=metadata,
                storage_options=storage_options,
            )
        except Exception as error:
            number = error.errno if isinstance(error, OSError) else None
            ranks.share("save", [type(error).__name__, f"{error!s:.2000}", number])
            raise
    if failure := ranks.share("save", None)[0]:
        raise _rank_zero_error(*failure)


def _first_parts(tree: Any) -> Any:
    # A checkpoint ties the leaves that are one object.
    parts = {
        id(leaf): _first_part(name, leaf)
        for name, leaf in zip(trees.names(tree), trees.leaves(tree), strict=True)
        if isinstance(leaf, Tensor) and isa(leaf.device, ParallelContext)
    }
    return trees.map(lambda leaf: parts.get(id(leaf), leaf), tree) if parts else tree


def _first_part(name: str, x: Tensor) -> Tensor:
    first, *others = unpack_parts(x)
    if any(other.shape != first.shape for other in others):
        raise errors.PackedError(
            f"save: the parts of {name!r} differ in shape, so the first cannot stand for all. Save "
            "all_gather(x), or the parts that x.device.unpack(x) gives."
        )
    return first


def _rank_zero_error(kind: str, text: str, number: int | None) -> Exception:
    """Rank 0's error, in its class if possible, so that all ranks take the same `except`."""
    message = f"save: rank 0 could not write the checkpoint: {kind}: {text}"
    if number is not None:
        return OSError(number, message)
    error: Exception = getattr(errors, kind if kind in errors.__all__ else "BackendError")(message)
    return error
