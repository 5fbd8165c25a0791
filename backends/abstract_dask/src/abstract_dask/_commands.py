"""What a client asks of a worker, and what it is told. Values and functions go by number."""

from __future__ import annotations

import pickle
import uuid
from collections.abc import Mapping
from typing import NamedTuple, Self

import abstract_api as ab
from abstract_api.backend import DType, HostArray
from abstract_api.errors import BackendError, Error


class Failure(NamedTuple):
    """An error. It stands in for the values that were not computed, and for all that need them."""

    token: str
    pickled: bytes

    @classmethod
    def of(cls, error: Exception, place: str) -> Self:
        """`error`, with `place` before its message. The client may lack another's class."""
        if type(error).__module__ == Error.__module__ or type(error) is MemoryError:
            usual = pickle.loads(pickle.dumps(error))
            usual.args = (f"{place}: {error}",)
        else:
            kind = MemoryError if isinstance(error, MemoryError) else BackendError
            usual = kind(f"{place}: {type(error).__name__}: {error}")
            for note in getattr(error, "__notes__", ()):
                usual.add_note(note)
        return cls(uuid.uuid4().hex, pickle.dumps(usual))

    def error(self) -> Exception:
        """A fresh exception to raise."""
        return pickle.loads(self.pickled)  # type: ignore[no-any-return]


class Traits(NamedTuple):
    """What the client has to know of the worker's context."""

    name: str
    dtypes: frozenset[DType]
    capabilities: frozenset[str]
    flushes_subnormals: bool
    known_failures: Mapping[str, str]
    executors: list[str]

    @classmethod
    def of(cls, device: ab.ImmediateContext) -> Self:
        return cls(
            device.name,
            device.dtypes,
            device.capabilities,
            device.flushes_subnormals,
            dict(device.known_failures),
            device.executor_names(),
        )


class Upload(NamedTuple):
    output: int
    array: HostArray
    line: str


class Define(NamedTuple):
    output: int
    function: bytes
    line: str


class Execute(NamedTuple):
    op: bytes
    """Its name and attributes, pickled once for all its uses."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    line: str


class Call(NamedTuple):
    function: int
    executor: str | None
    donated: tuple[int, ...] | None
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    line: str


class Export(NamedTuple):
    """Make a value into a parcel, which Dask can carry to another worker."""

    value: int
    parcel: int
    line: str


class Import(NamedTuple):
    """Make the parcel of this number, which has arrived, into the value of the same number."""

    output: int
    line: str


class Spoil(NamedTuple):
    """In place of an `Import` whose parcel cannot come."""

    output: int
    failure: Failure


class Free(NamedTuple):
    value: int


class Read(NamedTuple):
    value: int
    line: str


class Synchronize(NamedTuple):
    line: str


Command = Upload | Define | Execute | Call | Export | Import | Spoil | Free | Read | Synchronize


class Reply(NamedTuple):
    """The outcome of a batch of commands."""

    failures: list[Failure]
    """The errors that arose in it."""
    answer: HostArray | Failure | None
    """What its last command gave, if that is a `Read` or a `Synchronize`."""
