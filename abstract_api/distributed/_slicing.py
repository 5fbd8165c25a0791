"""Cutting tensors into a slice for each rank, and gathering a block's slices to compute with."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.op import wrap_all
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.interfaces import AbstractContext, Handles
from abstract_api._core.specs import byte_count
from abstract_api._dispatch.scope import active, home
from abstract_api._parallel.context import ParallelContext
from abstract_api._parallel.handles import pack_parts, unpack_parts
from abstract_api._transforms.autodiff.tape import TapeContext
from abstract_api._transforms.control.custom_vjp import custom_vjp
from abstract_api._transforms.control.remat import remat
from abstract_api.distributed._buckets import label_for
from abstract_api.distributed._groups import group_for
from abstract_api.distributed._ops import ALL_GATHER, REDUCE_SCATTER
from abstract_api.distributed._shares import shard
from abstract_api.distributed._world import rank_info
from abstract_api.errors import ArgumentError
from abstract_api.nn._modules.slices import LEADING_AXES, Pieces, Slice
from abstract_api.rtti import isa

# A slice of this size travels alone: copying it into a bucket and out costs more than a message.
_LARGE_BYTES = 1 << 20


@dataclass(frozen=True)
class Group:
    """The `Ranks` of a sharded model. `group` is as for any collective."""

    group: Any
    size: int

    @property
    def first_rank(self) -> int:
        """The number of the slice that this process holds, or of the first if it has several."""
        return 0 if isa(self.group, ParallelContext) else rank_info(self.group).rank

    def attrs(self, x: Tensor, label: str) -> dict[str, Any]:
        """The attributes of a collective along the last axis of `x`."""
        group = group_for(label, x.device, self.group)
        return {"axis": -1, "size": self.size, "label": label, "group": group}

    def joined(self, x: Tensor, label: str) -> Tensor:
        return ALL_GATHER(x, **self.attrs(x, label))

    def divided(self, whole: Tensor) -> Tensor:
        cut = Slice(whole.shape, self, "")
        flat = xp.reshape(whole, (*LEADING_AXES, cut.count))
        # Each concat makes a copy. A view would keep the whole tensor in memory.
        if active() is not None or isa(whole.device, ParallelContext):
            own = shard(_padded(flat, cut), axis=-1, group=self.group)
            return xp.concat([own, flat[..., :0]], axis=-1)

        def piece(rank: int, device: AbstractContext) -> Tensor:
            start, stop = cut.span(rank)
            padding = *LEADING_AXES, cut.length - (stop - start)
            zeros = xp.zeros(padding, dtype=flat.dtype, device=flat.device)
            return xp.concat([flat[..., start:stop], zeros], axis=-1).to_device(device)

        return self.assembled(piece, whole.device)

    def assembled(self, pieces: Pieces, device: AbstractContext) -> Tensor:
        if isa(self.group, ParallelContext):
            members = enumerate(self.group.members)
            return pack_parts(self.group, [pieces(rank, member) for rank, member in members])
        return pieces(self.first_rank, device)

    def held(self, x: Tensor) -> dict[int, Tensor]:
        """The slices in `x`, by rank: the reverse of `assembled`."""
        parts = unpack_parts(x) if isa(x.device, ParallelContext) else (x,)
        if isa(self.group, ParallelContext):
            return dict(enumerate(parts))
        return {self.first_rank: parts[0]}

    def __deepcopy__(self, memo: dict[int, Any]) -> Group:
        return self

    def __reduce__(self) -> NoReturn:
        refuse_pickling()


def refuse_pickling() -> NoReturn:
    """A pickle would hold one rank's slices, which any other rank would take for its own."""
    raise ArgumentError(
        "a sharded model, its gradients and its optimiser's state belong to their ranks, and "
        "cannot be pickled. Use distributed.save, or pickle distributed.gather_model(tree)."
    )


def _padded(flat: Tensor, cut: Slice) -> Tensor:
    missing = cut.length * cut.ranks.size - cut.count
    return xp.pad(flat, [(0, 0)] * (flat.ndim - 1) + [(0, missing)]) if missing else flat


@contextmanager
def gathered(
    subject: str, tensors: Sequence[Tensor], slices: Sequence[Slice], frozen: Sequence[bool]
) -> Iterator[list[Tensor]]:
    """The whole tensors. For the ops inside, `grad` gathers them again instead of keeping them."""
    gather = partial(gather_all, slices=slices, frozen=frozen)
    tape, wholes = active(), gather(subject, tensors)
    if not isa(tape, TapeContext):
        yield wholes
        return
    kept = [tape.unwrap(x.handle) for x in tensors]

    def again() -> Handles:
        return tuple(x.handle for x in gather(f"{subject} for the gradient", wrap_all(kept)))

    with tape.without_keeping(tuple(x.handle for x in wholes), again):
        yield wholes


def gather_all(
    subject: str, tensors: Sequence[Tensor], slices: Sequence[Slice], frozen: Sequence[bool]
) -> list[Tensor]:
    """The whole tensors, in few collectives. A slice's gradient is the mean of all ranks'."""
    buckets: defaultdict[object, list[int]] = defaultdict(list)
    for i, x in enumerate(tensors):
        alone = i if byte_count(x.spec) >= _LARGE_BYTES else None
        buckets[x.dtype, x.device, frozen[i], alone].append(i)
    wholes = list(tensors)
    for members in buckets.values():
        bucket = _Bucket(subject, [slices[i] for i in members])
        for i, whole in zip(members, bucket([tensors[i] for i in members]), strict=True):
            wholes[i] = whole
    return wholes


class _Bucket:
    """Slices of one dtype that travel together, as a matrix with a row for each rank."""

    def __init__(self, subject: str, slices: Sequence[Slice]) -> None:
        # Ranks compare labels, so those that call different experts cannot mix their slices.
        names = [cut.name for cut in slices]
        self._label = f"{subject} of {names[0]!r}"
        if len(names) > 1:
            self._label = label_for(f"{self._label} to {names[-1]!r}", names)
        self._slices = slices
        self._ranks: Any = slices[0].ranks
        edges = itertools.accumulate((cut.length for cut in slices), initial=0)
        self._columns = list(itertools.starmap(slice, itertools.pairwise(edges)))

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        if tensors[0].dtype not in dt.FLOATING:
            return self.sharded_weights(tensors)
        if tensors[0].dtype is dt.float16:
            # A custom rule gets cotangents in its results' dtype, and many underflow in float16.
            return [xp.astype(x, dt.float16) for x in self(list(map(widened, tensors)))]
        gather = custom_vjp(self.sharded_weights)
        gather.defvjp(lambda tensors: (gather(tensors), None), self._scattered)
        return gather(tensors)

    def sharded_weights(self, tensors: list[Tensor]) -> list[Tensor]:
        if len(tensors) == 1:
            return [self._slices[0].unpadded(self._ranks.joined(tensors[0], self._label))]
        # In a graph, the second gather would share the first one's bucket, and so keep it alive.
        device = tensors[0].device
        concat: Callable[..., Tensor] = xp.concat if home(device) is device else remat(xp.concat)
        joined = self._ranks.joined(concat(tensors, axis=-1), self._label)
        rows = xp.reshape(joined, (self._ranks.size, self._columns[-1].stop))
        return [
            cut.unpadded(xp.reshape(rows[:, columns], (cut.length * self._ranks.size,)))
            for cut, columns in zip(self._slices, self._columns, strict=True)
        ]

    def _scattered(self, _: None, cotangents: list[Tensor]) -> tuple[list[Tensor]]:
        # A slice's cotangent is already that of the ranks' mean loss. The collective's own rule
        # would divide it by their number again, in a second derivative.
        scatter = custom_vjp(self.sharded_gradients)
        scatter.defvjp(lambda wholes: (scatter(wholes), None), lambda _, slices: (self(slices),))
        return (scatter(cotangents),)

    def sharded_gradients(self, cotangents: list[Tensor]) -> list[Tensor]:
        size = self._ranks.size
        blocks = [
            xp.reshape(_padded(xp.reshape(g, (cut.count,)), cut), (size, cut.length))
            for g, cut in zip(cotangents, self._slices, strict=True)
        ]
        rows = blocks[0] if len(blocks) == 1 else xp.concat(blocks, axis=1)
        attrs = self._ranks.attrs(rows, f"the derivative of {self._label}")
        own = REDUCE_SCATTER(xp.reshape(rows, (*LEADING_AXES, rows.size)), op="mean", **attrs)
        return [own] if len(blocks) == 1 else [own[..., columns] for columns in self._columns]
