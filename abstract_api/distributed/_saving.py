"""One checkpoint for all ranks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from abstract_api import errors, tree as trees
from abstract_api._array.tensor import Tensor
from abstract_api._checkpoints import saving
from abstract_api._checkpoints.committing import JointSave
from abstract_api._checkpoints.formats.layout import Sliced
from abstract_api._checkpoints.formats.sliced import piece_name
from abstract_api._checkpoints.storage.paths import Options, Path, path_text, storage_of
from abstract_api._parallel.context import ParallelContext
from abstract_api._parallel.handles import unpack_parts
from abstract_api._transforms.jit.signals import before_due_signals
from abstract_api.distributed._buckets import label_for
from abstract_api.distributed._processes import ProcessGroup
from abstract_api.distributed._state import host_group
from abstract_api.nn._modules.slices import Slice, named_slices, refuse_stray_slices, slices_of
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
    """`ab.save` for all ranks. Every rank calls it, and waits until the checkpoint is whole.

    Each rank writes its own slices of a sharded model, and rank 0 all else. If any write fails,
    every rank raises. Of a packed tensor that is not sharded, the first part is saved, and parts of
    different shapes are refused. `ab.load` resumes under any number of ranks.
    """
    ranks, slices = host_group("save", group), named_slices(tree)
    layout = {name: (cut.name, cut.shape) for name, cut in slices.items()}
    # This also waits for a slower rank, which may still be reading the last checkpoint.
    ranks.share(label_for("save", layout) if slices else "save", None)
    refuse_stray_slices("save", tree)
    if slices:
        _save_slices(ranks, path, tree, slices, max_shard_bytes, metadata, storage_options)
        return

    def write() -> None:
        if ranks.rank == 0:
            saving.save(
                path,
                _first_parts(tree),
                max_shard_bytes=max_shard_bytes,
                metadata=metadata,
                storage_options=storage_options,
            )

    _on_all(ranks, write)


def _save_slices(
    ranks: ProcessGroup,
    path: Path,
    tree: Any,
    slices: Mapping[str, Slice],
    max_shard_bytes: int | None,
    metadata: Mapping[str, str] | None,
    storage_options: Options,
) -> None:
    groups: list[Any] = list(dict.fromkeys(cut.ranks for cut in slices.values()))
    arrays: dict[str, Any]
    notes: dict[str, str]

    @functools.cache
    def joint() -> JointSave:
        return JointSave(*storage_of(path_text(path), storage_options))

    def prepare() -> list[int]:
        nonlocal arrays, notes
        arrays, notes, _ = saving.prepared(_first_parts(tree), max_shard_bytes, metadata)
        for name in slices.keys() & arrays.keys():
            slices[name].check(name, arrays[name])
        if ranks.rank == 0:  # The others look at the folder only once it has been made.
            folder.enter_context(joint().opened())
        return [each.first_rank for each in groups]

    def write() -> dict[str, str]:
        own = {k: x for k, x in arrays.items() if k not in slices} if ranks.rank == 0 else {}
        # Where several groups each hold the model, the first process with a slice writes it.
        columns = zip(groups, zip(*numbers, strict=True), strict=True)
        writes = {each: held.index(held[ranks.rank]) == ranks.rank for each, held in columns}
        for name, cut in slices.items():
            if name in arrays and writes[cut.ranks]:
                own |= _pieces(name, arrays[name], cut)
        return joint().write(
            own, {} if ranks.rank else notes, max_shard_bytes, ranks.rank, ranks.size
        )

    def commit() -> None:
        if ranks.rank == 0:
            shapes = {name: cut.shape for name, cut in slices.items() if name in arrays}
            joint().commit(Sliced({k: v for files in written for k, v in files.items()}, shapes))
            folder.close()

    with contextlib.ExitStack() as folder:
        numbers = _on_all(ranks, prepare)
        written = _on_all(ranks, write)
        _on_all(ranks, commit)


def _pieces(name: str, x: Any, cut: Slice) -> dict[str, Any]:
    """This process's slices of a tensor without their padding, by the names they are stored as."""
    group: Any = cut.ranks
    pieces = {}
    for rank, part in group.held(x).items():
        start, stop = cut.span(rank)
        if start < stop or rank == 0:  # Even a tensor with no elements has a dtype to store.
            pieces[piece_name(name, start, stop)] = part.reshape(cut.length)[: stop - start]
    return pieces


def _on_all(ranks: ProcessGroup, work: Callable[[], Any]) -> list[Any]:
    """What `work` gives on each rank. If it fails on one, all raise."""
    try:
        result = work()
    except Exception as error:
        number = error.errno if isinstance(error, OSError) else None
        ranks.share("save", [None, [type(error).__name__, f"{error!s:.2000}", number]])
        raise
    outcomes = ranks.share("save", [result, None])
    for rank, (_, failure) in enumerate(outcomes):
        if failure:
            raise _error_of(rank, *failure)
    return [result for result, _ in outcomes]


def _first_parts(tree: Any) -> Any:
    """`tree`, with the first part of each packed tensor that is not sharded."""
    named = zip(trees.names(tree), trees.leaves(tree), slices_of(tree), strict=True)
    # A checkpoint ties the leaves that are one object.
    parts = {
        id(leaf): _first_part(name, leaf)
        for name, leaf, cut in named
        if not cut and isinstance(leaf, Tensor) and isa(leaf.device, ParallelContext)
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


def _error_of(rank: int, kind: str, text: str, number: int | None) -> Exception:
    """Another rank's error, in its class if possible, so that all ranks take the same `except`."""
    message = f"save: rank {rank} could not write the checkpoint: {kind}: {text}"
    if number is not None:
        return OSError(number, message)
    error: Exception = getattr(errors, kind if kind in errors.__all__ else "BackendError")(message)
    return error
