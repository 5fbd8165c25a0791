"""Small named values that one rank sets and the others read."""

from __future__ import annotations

import json
import threading
from typing import Any

from abstract_api._dispatch.scope import home, placement
from abstract_api._parallel.context import ParallelContext
from abstract_api._support.call_site import user_line
from abstract_api._support.locks import new_lock
from abstract_api.distributed._groups import without_device
from abstract_api.distributed._processes import ProcessGroup
from abstract_api.distributed._world import checked_timeout, processes
from abstract_api.errors import ArgumentError, TracingError, WaitError
from abstract_api.rtti import isa

# torch's store drops a connection that sends it 8 MiB.
_MAX_BYTES = 4 << 20
_LONGEST_NAME = 256
_RAW, _JSON = b"b", b"j"


class _LocalStore:
    """The store of a process that is on its own."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition(new_lock())

    def put(self, key: str, value: bytes, timeout: float) -> None:
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def get(self, key: str, timeout: float) -> bytes | None:
        with self._changed:
            return self._changed.wait_for(lambda: self._values.get(key), timeout)


_local_store = _LocalStore()


def set_state(name: str, value: Any, *, group: Any = None) -> None:
    """Make `value` what `get_state(name)` gives on every rank, in place of any earlier one.

    It is bytes, or anything that JSON holds, of up to 4 MiB. The other ranks need not take part.
    """
    key = _key("set_state", name)
    try:
        raw = isinstance(value, bytes | bytearray)
        data = _RAW + value if raw else _JSON + json.dumps(value).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(
            f"set_state: {name!r} must be bytes or fit in JSON: {error}. For a tensor, set "
            "x.tolist(), or use broadcast."
        ) from None
    if len(data) - 1 > _MAX_BYTES:
        raise ArgumentError(
            f"set_state: {name!r} takes {len(data) - 1:,} bytes, and the limit is {_MAX_BYTES:,}. "
            "Use broadcast, or a file."
        )
    (host_group("set_state", group).transport or _local_store).put(
        key, data, checked_timeout("set_state", None)
    )


def get_state(name: str, *, timeout: float | None = None, group: Any = None) -> Any:
    """The value that a rank has set under `name`, once there is one.

    It raises `WaitError` after `timeout` seconds, which may be 0. The default is that of `init`.
    """
    key, seconds = _key("get_state", name), checked_timeout("get_state", timeout)
    data = (host_group("get_state", group).transport or _local_store).get(key, seconds)
    if data is None:
        raise WaitError(f"get_state: no rank has set {name!r} within {seconds:g} s")
    return data[1:] if data.startswith(_RAW) else json.loads(data[1:])


def _key(subject: str, name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_NAME:
        raise ArgumentError(
            f"{subject}: `name` is a string of 1 to {_LONGEST_NAME} characters, not {name!r:.80}"
        )
    return json.dumps(name)


def host_group(subject: str, group: object) -> ProcessGroup:
    """The processes of a call that is not an op. The parts of a parallel context share one."""
    device = placement().device
    if home(device) is not device:
        raise TracingError(
            f"{user_line()}: {subject} would run only while the function is traced. Call it "
            "outside the traced function."
        )
    return ProcessGroup() if isa(group, ParallelContext) else processes(without_device(group))
