"""The collectives among processes. They give what `_in_process` gives, however the data travels."""

from __future__ import annotations

import functools
import json
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.op_record import Signature
from abstract_api._core.specs import byte_count
from abstract_api._support.counters import BYTES_MOVED, IN_TRANSIT, RANKS
from abstract_api.distributed import _in_process
from abstract_api.errors import BackendError, DTypeError, ShapeError

# gloo aborts if the ranks' sizes differ, so every collective opens with a frame of a fixed size to
# each other rank. A fast network carries them all in about the time of one message's latency.
_OPENING_BYTES, _SMALLEST_FRAME = 1 << 16, 256
_LENGTHS = struct.Struct("<II")
# gloo refuses other dtypes, and its min and max lose NaN.
_SUMMED_BY_TRANSPORT = dt.REAL_FLOATING | {dt.int32, dt.int64}
_MAX_RANKS_SHOWN = 4


class UnevenLengths(ShapeError):
    """The tensors of an all_gather differ only in their `lengths` along its axis."""

    lengths: tuple[int, ...]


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
        params = signature.params
        if self.size == 1:
            return op.among_parts([x], **params)[0]  # type: ignore[no-any-return]
        token = IN_TRANSIT.set(True)
        try:
            y = self._exchange(signature, x)
        finally:
            IN_TRANSIT.reset(token)
        BYTES_MOVED.add(byte_count(x.spec), x.device.name, RANKS)
        BYTES_MOVED.add(byte_count(y.spec), RANKS, x.device.name)
        return y

    def _exchange(self, signature: Signature, x: Tensor) -> Tensor:
        op: Any = signature.op
        params, on_host = signature.params, self.transport.route(x.device).on_host
        name, own = params["label"] or op.name, _header(signature, on_host)
        count = byte_count(x.spec)
        # A small tensor goes along with its header, which saves a second wait for the others.
        small = not count or (on_host and _LENGTHS.size + len(own) + count <= self._frame_bytes)
        inline = small or op.name not in _BULK_COLLECTIVES  # The rest read on the host.
        data = np.asarray(x).tobytes() if inline and count else b""
        fits = params.get("size", self.size) == self.size and 0 <= params.get("root", 0) < self.size
        with self.transport.using(name):
            headers, contents = self._exchange_frames(own, data)
            agreed = headers.count(own) == self.size
            if agreed and fits and not inline:
                return _BULK_COLLECTIVES[op.name](self.transport, x, **params)
        # Every rank has seen the same headers and sends no more, so the group stays usable.
        if not agreed:
            _refuse(name, headers)
        _in_process.check_size(op.name, params.get("size", self.size), self.size)
        _in_process.check_root(params.get("root", 0), self.size)
        if not count:
            return xp.zeros(signature.outputs[0].shape, dtype=x.dtype, device=x.device)
        arrays = (np.frombuffer(part, x.dtype.numpy).reshape(x.shape) for part in contents)
        parts = [xp.asarray(array, device=x.device) for array in arrays]
        return op.among_parts(parts, **params)[self.rank]  # type: ignore[no-any-return]

    def share(self, name: str, value: Any) -> list[Any]:
        """Every rank's `value`, by way of JSON. `name` is the call that they must all be in."""
        if self.size == 1:
            return [value]
        own = json.dumps({"call": name}).encode()
        with self.transport.using(name):
            headers, contents = self._exchange_frames(own, json.dumps(value).encode())
        if headers.count(own) != self.size:
            _refuse(name, headers)
        return list(map(json.loads, contents))

    @property
    def _frame_bytes(self) -> int:
        return max(_OPENING_BYTES // (self.size - 1), _SMALLEST_FRAME)

    def _exchange_frames(self, header: bytes, data: bytes) -> tuple[list[bytes], list[bytes]]:
        """Every rank's header and data. If any are too long for a frame, it takes two rounds."""
        own, room = _LENGTHS.pack(len(header), len(data)) + header + data, self._frame_bytes
        frames = self.transport.exchange(own[:room], room)
        lengths = list(map(_LENGTHS.unpack_from, frames))
        if (longest := _LENGTHS.size + max(map(sum, lengths))) > room:
            frames = self.transport.exchange(own, longest)
        rows = [(frame[_LENGTHS.size :], *n) for frame, n in zip(frames, lengths, strict=True)]
        return [bytes(b[:m]) for b, m, _ in rows], [bytes(b[m : m + n]) for b, m, n in rows]


@functools.lru_cache(1024)
def _header(signature: Signature, on_host: bool) -> bytes:
    """All that the ranks must agree on."""
    op: Any = signature.op
    params, (x,) = signature.params, signature.inputs
    shown = ", ".join(f"{k}={params[k]!r}" for k in ("op", "axis", "size", "root") if k in params)
    call = f"{op.name}({shown})"
    call = f"{params['label']}: {call}" if params["label"] else call
    header = {"call": call + " on a GPU" * (not on_host), "dtype": x.dtype.name, "shape": x.shape}
    if op.concatenates:
        header["axis"] = params["axis"]
    return json.dumps(header).encode()


def _refuse(name: str, headers: Sequence[bytes]) -> NoReturn:
    """Raise the error for ranks that differ."""
    found = list(map(json.loads, headers))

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


def _all_gather(transport: Any, x: Tensor, *, axis: int, **_: Any) -> Tensor:
    shape = (*x.shape[:axis], -1, *x.shape[axis + 1 :])
    return xp.reshape(xp.moveaxis(transport.all_gather(x), 0, axis), shape)


def _reduce_scatter(transport: Any, x: Tensor, *, op: str, axis: int, **_: Any) -> Tensor:
    pieces = xp.reshape(x, (*x.shape[:axis], transport.size, -1, *x.shape[axis + 1 :]))
    return _in_process.combined(xp.unstack(transport.all_to_all(xp.moveaxis(pieces, axis, 0))), op)


def _broadcast(transport: Any, x: Tensor, *, root: int, **_: Any) -> Tensor:
    return transport.broadcast(x, root)  # type: ignore[no-any-return]


_BULK_COLLECTIVES: Mapping[str, Callable[..., Tensor]] = {
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "broadcast": _broadcast,
}
