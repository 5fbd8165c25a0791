"""The worker's side: the values of one remote context, and running commands on them.

The values are not Dask's own results. Its scheduler remembers how each of those was made, which
grows with every step of a loop, and makes a lost one again without saying so.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import pickle
import time
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from distributed import get_worker

import abstract_api as ab
from abstract_api.backend import OPS, HostArray, OpRecord, function_from_bytes, tracing
from abstract_api.errors import BackendError, UnsupportedError
from abstract_api.rtti import isa
from abstract_dask._commands import (
    Call,
    Command,
    Define,
    Execute,
    Export,
    Failure,
    Free,
    Import,
    Read,
    Reply,
    Spoil,
    Synchronize,
    Traits,
    Upload,
)

_REPLY_SECONDS, _RETRY_SECONDS = 1, 0.1
_sessions: WeakValueDictionary[str, Session] = WeakValueDictionary()


class _Spoilt(Exception):
    """An input is a `Failure`, which is the one argument."""


class Session:
    """A Dask actor, so it is never moved or made again, and is freed when no client wants it."""

    def __init__(self, key: str) -> None:
        self._worker = get_worker()
        self._values: dict[int, Any] = {}
        self._batches = 0
        self._held = b""
        self._replies: asyncio.Queue[bytes] = asyncio.Queue()
        self.parcels: dict[int, HostArray | Failure] = {}
        _sessions[key] = self

    async def is_working(self) -> bool:
        """Being a coroutine, this answers while a long op runs."""
        return is_running(self._worker)

    def open(self, device: str) -> bytes:
        """Choose the device. Gives its `Traits`, or a `Failure`."""
        try:
            self._device = eager_context(device)
        except Exception as error:
            return pickle.dumps(Failure.of(error, f"on worker {self._worker.name}"))
        return pickle.dumps(Traits.of(self._device))

    def first_failure(self) -> bytes:
        """The first parcel that is a `Failure`, or None."""
        return pickle.dumps(next((x for x in self.parcels.values() if type(x) is Failure), None))

    def hold(self, batch: bytes) -> None:
        """Keep the next batch, which is too large to be the argument of a task."""
        self._held = batch

    def run_as_task(self, number: int, batch: bytes | None) -> None:
        """`run`, with the result left for `reply`."""
        self._worker.loop.add_callback(self._replies.put_nowait, self.run(number, batch))

    async def reply(self) -> bytes | None:
        """What `run_as_task` gives, two round trips sooner than a task's result would come.

        None if it is not ready in a moment: waiting for ever would keep the session alive.
        """
        # With no task or future between, the reply leaves before the worker winds the task up.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REPLY_SECONDS):
                return await self._replies.get()
        return None

    def run(self, number: int, batch: bytes | None) -> bytes:
        """Run the commands of a batch in order. Gives a `Reply`."""
        if number != self._batches:
            raise BackendError("Dask tried to run a task again, which could change its values")
        self._batches += 1
        commands: list[Command] = pickle.loads(batch or self._held)
        self._held = b""
        failures: list[Failure] = []
        answer: HostArray | Failure | None = None
        commands.reverse()  # Each is dropped as it runs, and an upload's array with it.
        while commands:
            command = commands.pop()
            try:
                answer = self._obey(command, reversed(commands))
            except _Spoilt as spoilt:
                answer = self._spoil(command, spoilt.args[0])
            except Exception as error:
                place = f"{getattr(command, 'line', '')}: on worker {self._worker.name}"
                answer = self._spoil(command, Failure.of(error, place))
                failures.append(answer)
        return pickle.dumps(Reply(failures, answer), pickle.HIGHEST_PROTOCOL)

    def _obey(self, command: Command, later: Iterable[Command]) -> HostArray | None:
        values, device = self._values, self._device
        match command:
            case Free(value):
                values.pop(value, None)
                self.parcels.pop(value, None)  # A move that fails leaves its parcel behind.
            case Execute(pickled, inputs, outputs):
                op, attrs = _bound(pickled)
                results = device.execute(op, tuple(map(self._get, inputs)), attrs)
                values.update(zip(outputs, results, strict=True))
            case Call():
                self._call(command, later)
            case Upload(output, array):
                values[output] = device.constant(array)
            case Define(output, function):
                values[output] = function_from_bytes(function)
            case Export(value, parcel):
                self.parcels[parcel] = np.asarray(self._get(value))
            case Import(output):
                values[output] = device.constant(_sound(self.parcels.pop(output)))
            case Spoil(output, failure):
                values[output] = failure
            case Read(value):
                return np.asarray(self._get(value))
            case Synchronize():
                device.synchronize()
        return None

    def _get(self, value: int) -> Any:
        return _sound(self._values[value])

    def _call(self, call: Call, later: Iterable[Command]) -> None:
        function, device = self._get(call.function), self._device
        specs = tuple([self._get(x).spec for x in call.inputs])
        key = Session, specs, call.executor, call.donated
        if (plan := function.derived.get(key)) is None:
            compiled = function.compile(device, specs, call.executor, call.donated)
            plan = function.derived.put(
                key, (device.guard(compiled.consume), function.infer(specs))
            )
        run, output_specs = plan
        arrays = [self._get(x).native for x in call.inputs]
        # The client drops what it donates straight after the call. Only then may it be written to.
        for free in itertools.takewhile(lambda command: type(command) is Free, later):
            self._obey(free, ())
        results = run(arrays)
        if device.evaluate:
            device.evaluate(results)
        self._values.update(zip(call.outputs, map(device.wrap, results, output_specs), strict=True))

    def _spoil(self, command: Command, failure: Failure) -> Failure:
        """Put `failure` wherever the command's results would have gone."""
        if isinstance(command, Execute | Call):
            self._values.update(dict.fromkeys(command.outputs, failure))
        elif isinstance(command, Upload | Define | Import):
            self._values[command.output] = failure
        elif isinstance(command, Export):
            self.parcels[command.parcel] = failure
        return failure


def is_running(dask_worker: Any) -> bool:
    """False while Dask gives the worker no tasks because it is short of memory."""
    return bool(dask_worker.status.name != "paused")


async def reaches(address: str, seconds: float, dask_worker: Any) -> bool:
    """Whether the worker at `address` answers this one within so many seconds."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        try:
            await asyncio.wait_for(dask_worker.rpc(address).identity(), left)
        except OSError:  # A timeout is one too.
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            return True
    return False


def eager_context(device: str) -> ab.ImmediateContext:
    """The context of this process that a remote one of `device` stands for."""
    if device.partition(":")[0] != "dask" and isa(found := ab.context(device), ab.ImmediateContext):
        return found
    raise BackendError(f'a remote device is a local eager one, such as "numpy", not {device!r}')


def _sound(value: Any) -> Any:
    if type(value) is Failure:
        raise _Spoilt(value)
    return value


@functools.lru_cache(4096)
def _bound(pickled: bytes) -> tuple[OpRecord, tracing.Attrs]:
    name, attrs = pickle.loads(pickled)
    if name not in OPS:
        raise UnsupportedError(f"there is no op named {name!r}. {tracing.why_missing(name) or ''}")
    return OPS[name], OPS[name].bind(attrs)


# The tasks. They find the session by its key, since an actor as an argument would be a proxy.


def _session(key: str) -> Session:
    if (session := _sessions.get(key)) is None:
        raise BackendError("the worker has been restarted")
    return session


def run_batch(key: str, number: int, batch: bytes | None) -> None:
    _session(key).run_as_task(number, batch)


def send_parcels(key: str, numbers: Sequence[int], keep: bool) -> bytes:
    parcels = _session(key).parcels
    chosen = [parcels[n] if keep else parcels.pop(n) for n in numbers]
    return pickle.dumps(chosen, pickle.HIGHEST_PROTOCOL)


def receive_parcels(key: str, numbers: Sequence[int], sent: bytes) -> None:
    _session(key).parcels.update(zip(numbers, pickle.loads(sent), strict=True))
