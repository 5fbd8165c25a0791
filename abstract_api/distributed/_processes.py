"""The collectives among processes. They give what `_in_process` gives, however the data travels."""

from __future__ import annotations

import contextlib
import functools
import json
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.op_record import Signature
from abstract_api._core.specs import byte_count
from abstract_api._support.counters import BYTES_MOVED, IN_TRANSIT, RANKS
from abstract_api.distributed import _in_process
from abstract_api.distributed._background import OutOfOrder, worker_of
from abstract_api.errors import BackendError, DTypeError, Error, ShapeError

_T = TypeVar("_T")

# gloo aborts if the ranks' sizes differ, so every collective opens with a frame of a fixed size to
# each other rank. A fast network carries them all in about the time of one message's latency.
_OPENING_BYTES, _SMALLEST_FRAME = 1 << 16, 256
# The bytes of the header and of the data, how many collectives this one overtakes, and whether the
# rank has abandoned a call since its last.
_PREFIX = struct.Struct("<III?")
# gloo refuses other dtypes, and its min and max lose NaN.
_SUMMED_BY_TRANSPORT = dt.REAL_FLOATING | {dt.int32, dt.int64}
_MAX_RANKS_SHOWN = 4
_SHOWN = "op", "axis", "split_axis", "concat_axis", "size", "root"


class UnevenLengths(ShapeError):
    """The tensors of an all_gather differ only in their `lengths` along its axis."""

    lengths: tuple[int, ...]


class _Frame(NamedTuple):
    """What one rank opens a collective with."""

    header: bytes
    data: bytes
    overtakes: int
    has_abandoned: bool


@dataclass(frozen=True, repr=False)
class ProcessGroup:
    """A group of processes, as one of them sees it."""

    transport: Any = None
    """The torch backend's `Transport`. A process that is on its own has none."""

    @property
    def rank(self) -> int:
        return 0 if self.transport is None else int(self.transport.rank)

    @property
    def size(self) -> int:
        return 1 if self.transport is None else int(self.transport.size)

    def __repr__(self) -> str:
        return f"<group of {self.size}>"

    def run(self, signature: Signature, x: Tensor) -> Tensor:
        """This rank's result of a collective, in new memory on the device of `x`."""
        op: Any = signature.op
        if self.size == 1:
            return op.among_parts([x], **signature.params)[0]  # type: ignore[no-any-return]
        with in_transit():
            name = signature.params["label"] or op.name
            y = self._in_turn(name, lambda: self.exchange(signature, x, 0))
        count_bytes(signature, x.device.name)
        return y

    def _in_turn(self, name: str, exchange: Callable[[], _T]) -> _T:
        """Run `exchange` in this thread, after what is in the background."""
        if (worker := worker_of(self.transport)).is_busy:
            self.transport.check(name)
            worker.drain()
        with contextlib.suppress(OutOfOrder):
            return exchange()
        return exchange()  # The others have gone back to the program's order.

    def exchange(self, signature: Signature, x: Tensor, overtakes: int) -> Tensor:
        """Offer a collective that `overtakes` some earlier ones, and run it if all ranks agree."""
        op: Any = signature.op
        params, on_host = signature.params, self.transport.route(x.device).on_host
        name, own = params["label"] or op.name, _header(signature, on_host)
        count = byte_count(x.spec)
        # A small tensor goes along with its header, which saves a second wait for the others.
        small = not count or (on_host and _PREFIX.size + len(own) + count <= self._frame_bytes)
        inline = small or op.name not in _BULK_COLLECTIVES  # The rest read on the host.
        data = np.asarray(x).tobytes() if inline and count else b""
        fits = params.get("size", self.size) == self.size and 0 <= params.get("root", 0) < self.size
        with self.transport.using(name):
            frames = self._exchange_frames(own, data, overtakes)
            agreed = _agree(frames)
            if agreed and fits and not inline:
                return _BULK_COLLECTIVES[op.name](self.transport, x, **params)
        # Every rank has seen the same headers and sends no more, so the group stays usable.
        with _on_all_ranks():
            if not agreed:
                _refuse(name, frames)
            _in_process.check_size(op.name, params.get("size", self.size), self.size)
            _in_process.check_root(params.get("root", 0), self.size)
        if not count:
            return xp.zeros(signature.outputs[0].shape, dtype=x.dtype, device=x.device)
        arrays = (np.frombuffer(f.data, x.dtype.numpy).reshape(x.shape) for f in frames)
        parts = [xp.asarray(array, device=x.device) for array in arrays]
        return op.among_parts(parts, **params)[self.rank]  # type: ignore[no-any-return]

    def share(self, name: str, value: Any) -> list[Any]:
        """Every rank's `value`, by way of JSON. `name` is the call that they must all be in."""
        if self.size == 1:
            return [value]
        return self._in_turn(name, lambda: self._share(name, value))

    def _share(self, name: str, value: Any) -> list[Any]:
        own = json.dumps({"call": name}).encode()
        with self.transport.using(name):
            frames = self._exchange_frames(own, json.dumps(value).encode(), 0)
        if not _agree(frames):
            _refuse(name, frames)
        return [json.loads(frame.data) for frame in frames]

    def give_up(self) -> NoReturn:
        """Raise, here and on the ranks that wait for a collective which this one cannot start."""
        name = "a compiled function that has raised, or has a collective in a callback"
        self._share(name, None)
        raise BackendError(f"every rank is in {name}")

    @property
    def _frame_bytes(self) -> int:
        return max(_OPENING_BYTES // (self.size - 1), _SMALLEST_FRAME)

    def _exchange_frames(self, header: bytes, data: bytes, overtakes: int) -> list[_Frame]:
        """Every rank's header and data. If any are too long for a frame, it takes two rounds."""
        abandoned, room = worker_of(self.transport).take_abandoned(), self._frame_bytes
        own = _PREFIX.pack(len(header), len(data), overtakes, abandoned) + header + data
        frames = self.transport.exchange(own[:room], room)
        prefixes = list(map(_PREFIX.unpack_from, frames))
        if (longest := _PREFIX.size + max(m + n for m, n, *_ in prefixes)) > room:
            frames = self.transport.exchange(own, longest)
        rows = zip((frame[_PREFIX.size :] for frame in frames), prefixes, strict=True)
        return [_Frame(bytes(b[:m]), bytes(b[m : m + n]), *rest) for b, (m, n, *rest) in rows]


@contextlib.contextmanager
def in_transit() -> Iterator[None]:
    """Inside, what passes through the host is not counted as moved there."""
    token = IN_TRANSIT.set(True)
    try:
        yield
    finally:
        IN_TRANSIT.reset(token)


def count_bytes(signature: Signature, device: str) -> None:
    """Count a collective's input as moved to the other ranks, and its result as moved back."""
    BYTES_MOVED.add(byte_count(signature.inputs[0]), device, RANKS)
    BYTES_MOVED.add(byte_count(signature.outputs[0]), RANKS, device)


@contextlib.contextmanager
def _on_all_ranks() -> Iterator[None]:
    try:
        yield
    except Error as error:
        vars(error)["is_on_all_ranks"] = True
        raise


def is_on_all_ranks(error: BaseException) -> bool:
    """Whether every rank has raised at the same collective, and so they are still in step."""
    return "is_on_all_ranks" in vars(error)


def _agree(frames: Sequence[_Frame]) -> bool:
    return len({(frame.header, frame.overtakes, frame.has_abandoned) for frame in frames}) == 1


@functools.lru_cache(1024)
def _header(signature: Signature, on_host: bool) -> bytes:
    """All that the ranks must agree on."""
    op: Any = signature.op
    params, (x,) = signature.params, signature.inputs
    shown = ", ".join(f"{k}={params[k]!r}" for k in _SHOWN if k in params)
    call = f"{op.name}({shown})"
    call = f"{params['label']}: {call}" if params["label"] else call
    header = {"call": call + " on a GPU" * (not on_host), "dtype": x.dtype.name, "shape": x.shape}
    if op.concatenates:
        header["axis"] = params["axis"]
    return json.dumps(header).encode()


def _refuse(name: str, frames: Sequence[_Frame]) -> NoReturn:
    """Raise the error for ranks that differ."""
    abandoned = [frame.has_abandoned for frame in frames]
    if any(abandoned) and not all(abandoned):
        raise BackendError(
            f"{name}: rank {abandoned.index(True)} raised an error in a compiled function that had "
            f"started collectives, but rank {abandoned.index(False)} did not, so they are out of "
            "step. Repeat the step on all ranks, or restart them from the last checkpoint."
        )
    if any(frame.overtakes for frame in frames):
        raise OutOfOrder
    found = [json.loads(frame.header) for frame in frames]

    def differ(key: str) -> bool:
        return any(header.get(key) != found[0].get(key) for header in found)

    first_ranks: dict[str, int] = {}
    for rank, header in enumerate(found):
        if differ("call"):
            first_ranks.setdefault(f"is in {header['call']}", rank)
        else:
            first_ranks.setdefault(f"has {header['dtype']}{header['shape']}", rank)
    shown = list(first_ranks.items())[:_MAX_RANKS_SHOWN]
    facts = f"{name}: " + ", but ".join(f"rank {rank} {text}" for text, rank in shown)
    if differ("call"):
        raise BackendError(f"{facts}. Every rank must run the same collectives, in the same order.")
    if differ("dtype"):
        raise DTypeError(f"{facts}. Every rank must give the same dtype.")
    shapes, axis = [header["shape"] for header in found], found[0].get("axis")
    if axis is None or len({(*shape[:axis], *shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ShapeError(f"{facts}. Every rank must give the same shape.")
    error = UnevenLengths(f"{facts}. Only plain tensors outside a trace may differ: pad them.")
    error.lengths = tuple(shape[axis] for shape in shapes)
    raise error


def _all_reduce(transport: Any, x: Tensor, *, op: str, **_: Any) -> Tensor:
    if op not in ("sum", "mean") or x.dtype not in _SUMMED_BY_TRANSPORT:
        return _in_process.combined(xp.unstack(transport.all_gather(x)), op)
    widened = xp.astype(x, dt.float32) if x.dtype in dt.HALF else x
    total = transport.all_reduce(widened, transport.size if op == "mean" else 1)
    return xp.astype(total, x.dtype, copy=False)


def _pieces(x: Tensor, count: int, axis: int) -> Tensor:
    """`x` cut along `axis`, with the pieces along a new first axis."""
    return xp.moveaxis(xp.reshape(x, (*x.shape[:axis], count, -1, *x.shape[axis + 1 :])), axis, 0)


def _joined(pieces: Tensor, axis: int) -> Tensor:
    """The inverse of `_pieces`."""
    shape = pieces.shape[1:]
    return xp.reshape(xp.moveaxis(pieces, 0, axis), (*shape[:axis], -1, *shape[axis + 1 :]))


def _all_gather(transport: Any, x: Tensor, *, axis: int, **_: Any) -> Tensor:
    return _joined(transport.all_gather(x), axis)


def _reduce_scatter(transport: Any, x: Tensor, *, op: str, axis: int, **_: Any) -> Tensor:
    pieces = _pieces(x, transport.size, axis)
    # It saves an array for each rank. On a GPU, torch would round the mean differently.
    adds_in_place = x.dtype in _SUMMED_BY_TRANSPORT - dt.HALF and transport.route(x.device).on_host
    if op in ("sum", "mean") and adds_in_place:
        return transport.reduce_scatter(pieces, transport.size if op == "mean" else 1)  # type: ignore[no-any-return]
    return _in_process.combined(xp.unstack(transport.all_to_all(pieces)), op)


def _all_to_all(
    transport: Any, x: Tensor, *, split_axis: int, concat_axis: int, **_: Any
) -> Tensor:
    return _joined(transport.all_to_all(_pieces(x, transport.size, split_axis)), concat_axis)


def _broadcast(transport: Any, x: Tensor, *, root: int, **_: Any) -> Tensor:
    return transport.broadcast(x, root)  # type: ignore[no-any-return]


_BULK_COLLECTIVES: Mapping[str, Callable[..., Tensor]] = {
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
    "broadcast": _broadcast,
}
