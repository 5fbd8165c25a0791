"""Moving tensors of any backend through one of torch's process groups."""

from __future__ import annotations

import contextlib
import os
import re
import time
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import abstract_api as ab
from abstract_api.backend import new_lock
from abstract_api.errors import BackendError, WaitError
from abstract_api.rtti import cast, isa
from abstract_torch._context import TorchContext, context_for
from abstract_torch._distributed.heap import Trimmer, receiving_buffer
from abstract_torch._distributed.store import TimedStore
from abstract_torch._dtypes import FROM_TORCH


class Transport:
    """A ProcessGroup that carries bytes, and adds numbers. The core builds collectives on it.

    The ranks must make the same calls on the same specs, or gloo aborts. No input is written, none
    may be empty, and each result is in new memory on the device of the input.
    """

    def __init__(self, group: dist.ProcessGroup, prefix: str) -> None:
        self._trimmer = Trimmer()
        # Caches keep a transport for long, and must not keep the sockets of a destroyed group.
        self._reference = weakref.ref(group)
        self._prefix = prefix
        self._lock = new_lock()
        self._process = os.getpid()
        self._failure: str | None = None
        backends = dist.get_backend_config(self._group()).split(",")
        self._has_nccl = "cuda:nccl" in backends
        self._has_host = any(backend.startswith("cpu:") for backend in backends)
        self.rank, self.size = group.rank(), group.size()

    def _group(self) -> dist.ProcessGroup:
        if (group := self._reference()) is not None:
            with contextlib.suppress(ValueError):
                dist.get_backend(group)
                return group
        raise BackendError(
            "this process group has been destroyed. Pass a new one, and trace again any function "
            "that used it."
        )

    def set_timeout(self, seconds: float) -> None:
        """Limit each later wait for the other ranks."""
        self._group().set_timeout(timedelta(seconds=seconds))
        self._group().get_group_store().set_timeout(timedelta(seconds=seconds))

    def route(self, device: ab.AbstractContext) -> TorchContext:
        """Where the tensors of `device` are while they travel."""
        if self._has_nccl and isa(device, TorchContext) and not device.on_host:
            return device
        return self._default_route()

    def _default_route(self) -> TorchContext:
        return context_for("cpu" if self._has_host else "cuda")

    def fail(self, where: str) -> None:
        """Refuse all later collectives, as the ranks may be out of step since `where`."""
        self._failure = self._failure or where

    def check(self, name: str) -> None:
        """Raise if no collective can be run any more, with no wait for one that is running."""
        if os.getpid() != self._process:
            raise BackendError(
                f"{name}: this process is a fork of a rank, and the group's threads stayed in the "
                "parent. Run collectives in the rank's own process."
            )
        self._group()
        if self._failure is not None:
            raise WaitError(f"{name}: the group failed earlier, in {self._failure}. {_REMEDY}")

    @contextlib.contextmanager
    def using(self, name: str) -> Iterator[None]:
        """Hold the transport for the calls of one collective, and explain their failure."""
        # gloo's threads could not write to tensors made in the user's inference mode.
        with self._lock, torch.inference_mode(False):
            self.check(name)
            began = time.monotonic()
            try:
                yield
            except _PeerLost as lost:
                self._failure = name
                raise WaitError(
                    f"{name}: rank {self.rank} of {self.size} gave up after "
                    f"{time.monotonic() - began:.1f} s, as another rank has died, hangs or left "
                    f"out this call ({lost}). {_REMEDY}"
                ) from lost.__cause__
            except BaseException:
                self._failure = name  # The others may be a call ahead, with a message on its way.
                raise

    def call(self, collective: Any, *tensors: Any, **options: Any) -> None:
        """Run one of torch's collectives on the group, inside `using`."""
        try:
            collective(*tensors, group=self._group(), **options)
        except RuntimeError as error:
            if _is_about_another_rank(error):
                raise _PeerLost(reason(error)) from error
            raise

    def exchange(self, message: bytes, length: int) -> list[memoryview]:
        """Every rank's message, padded to `length`."""
        frames = np.zeros((self.size, length), np.uint8)
        frames[:, : len(message)] = np.frombuffer(message, np.uint8)
        sent = torch.from_numpy(frames).to(self._default_route().torch_device)
        received = torch.empty_like(sent)
        # It takes one hop, where gloo's all_gather goes round a ring.
        self.call(dist.all_to_all_single, received, sent)
        return [frame.data for frame in received.cpu().numpy()]

    def all_reduce(self, x: ab.Tensor, divisor: int) -> ab.Tensor:
        """The sum of all ranks' `x`, over `divisor`. Its dtype is one that gloo and NCCL add."""
        total = self._packed(x, copy=True)
        self.call(dist.all_reduce, total)
        return self._unpacked(total if divisor == 1 else total.div_(divisor), x)

    def all_gather(self, x: ab.Tensor) -> ab.Tensor:
        """All ranks' `x`, along a new first axis."""
        sent = self._packed(x, copy=False)
        received = receiving_buffer(sent, (self.size, *sent.shape))
        rows = list(_bytes(received).view(self.size, -1))
        if sent.is_cpu and self.size <= _MOST_BROADCASTS and sent.nbytes >= _WORTH_BROADCASTS:
            rows[self.rank].copy_(_bytes(sent))
            self.call(_broadcast_each, rows)
        else:
            self.call(dist.all_gather, rows, _bytes(sent))
        return self._unpacked(received, x)

    def all_to_all(self, x: ab.Tensor) -> ab.Tensor:
        """All ranks' `x[self.rank]`, along a new first axis."""
        return self._unpacked(self._transposed(x), x)

    def reduce_scatter(self, x: ab.Tensor, divisor: int) -> ab.Tensor:
        """The sum of all ranks' `x[self.rank]` in their order, over `divisor`."""
        first, second, *rest = self._transposed(x)
        total = first + second
        for piece in rest:
            total += piece
        return self._unpacked(total if divisor == 1 else total.div_(divisor), x)

    def _transposed(self, x: ab.Tensor) -> torch.Tensor:
        sent = self._packed(x, copy=False)
        self._trimmer.count(sent)
        received = receiving_buffer(sent, sent.shape)
        self.call(dist.all_to_all_single, _bytes(received), _bytes(sent))
        return received

    def broadcast(self, x: ab.Tensor, root: int) -> ab.Tensor:
        """The `x` of the group's rank `root`."""
        result = self._packed(x, copy=True)
        self.call(dist.broadcast, _bytes(result), group_src=root)
        return self._unpacked(result, x)

    def _packed(self, x: ab.Tensor, *, copy: bool) -> torch.Tensor:
        """`x` on its route, and contiguous: gloo ignores strides."""
        handle, route = cast(x.handle, ab.ImmediateTensorHandle), self.route(x.device)
        if handle.context is not route:
            array = handle.context.to_numpy(handle.native)
            return route.from_numpy(np.array(array, order="C", copy=copy or None)).contiguous()
        native: torch.Tensor = handle.native.resolve_conj().resolve_neg()
        return native.clone(memory_format=torch.contiguous_format) if copy else native.contiguous()

    def _unpacked(self, native: torch.Tensor, beside: ab.Tensor) -> ab.Tensor:
        device = beside.device
        if device is (route := self.route(device)):
            spec = ab.TensorSpec(tuple(native.shape), FROM_TORCH[native.dtype])
            return ab.Tensor(route.wrap(native, spec))
        return ab.Tensor(device.constant(route.to_numpy(native)))

    def put(self, key: str, value: bytes, timeout: float) -> None:
        """Store a value where all ranks can read it."""
        with self._store(timeout) as store:
            store.set(self._prefix + key, value)

    def get(self, key: str, timeout: float) -> bytes | None:
        """A stored value, or None if there is still none after `timeout` seconds."""
        with self._store(timeout) as store:
            return store.get(self._prefix + key) if store.appears(self._prefix + key) else None

    @contextlib.contextmanager
    def _store(self, timeout: float) -> Iterator[TimedStore]:
        try:
            yield TimedStore(self._group().get_group_store(), timeout)
        except RuntimeError as error:
            raise WaitError(
                f"the store of the process group does not answer ({reason(error)}). It ends with "
                "torchrun, or without that, with rank 0."
            ) from error


# gloo's all_gather receives into a buffer of its own, and copies that out. Broadcasts do not.
_MOST_BROADCASTS, _WORTH_BROADCASTS = 8, 1 << 20
_REMEDY = "Restart all ranks from the last checkpoint."
# gloo raises a plain RuntimeError, and NCCL one class for all its failures.
_SIGNS_OF_LOSS = re.compile(
    "gloo/transport|time(d )?out|by peer|broken pipe|remote process|ncclRemoteError|aborted",
    re.IGNORECASE,
)


class _PeerLost(Exception):
    """torch could not finish a collective."""


def _is_about_another_rank(error: RuntimeError) -> bool:
    """Any other error, such as running out of memory, is this rank's own and goes on as it is."""
    return isinstance(error, dist.DistNetworkError | dist.DistStoreError) or bool(
        _SIGNS_OF_LOSS.search(str(error))
    )


def _broadcast_each(rows: list[torch.Tensor], group: dist.ProcessGroup) -> None:
    works: list[Any] = [
        dist.broadcast(row, group=group, group_src=rank, async_op=True)
        for rank, row in enumerate(rows)
    ]
    for work in works:
        work.wait()


def _bytes(contiguous: torch.Tensor) -> torch.Tensor:
    # A reshape would keep the stride of a single element, which may be anything.
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def reason(error: Exception) -> str:
    """The first sentence of one of torch's errors, without the place in its source."""
    return re.split(r"\n|\. ", re.sub(r"^\[.*?\] ", "", str(error)))[0]
