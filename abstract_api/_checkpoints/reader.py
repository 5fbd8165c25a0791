"""Reading a checkpoint's names, shapes and dtypes, and single tensors from it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Self

from abstract_api._array.conversion import asarray
from abstract_api._array.tensor import Device, Tensor
from abstract_api._checkpoints.formats import extras
from abstract_api._checkpoints.opening import blaming, open_checkpoint
from abstract_api._checkpoints.storage.paths import Options, Path, path_text, storage_of
from abstract_api._core.host import HostArray
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import as_device
from abstract_api._support.printable import without_secrets
from abstract_api._support.suggest import suggest
from abstract_api.errors import ArgumentError, UnsupportedError


class OpenCheckpoint:
    """A checkpoint whose headers have been read. With `widen`, float8 shows as float32."""

    def __init__(self, path: Path, storage_options: Options = None, widen: bool = False) -> None:
        text = path_text(path)
        self.path = without_secrets(text)
        with contextlib.ExitStack() as files:
            found = open_checkpoint(*storage_of(text, storage_options), files)
            with blaming(self.path):
                tied, self.strings = extras.extras_from(found.metadata.pop(extras.KEY, "{}"))
            self.close = weakref.finalize(self, files.pop_all().close)
        widened = found.widened if widen else {}
        self.metadata, self.entries = found.metadata, found.entries | widened
        self.unreadable = {k: v for k, v in found.unreadable.items() if k not in widened}
        # A shard that is opened alone lists the ties of the other shards too.
        tied = {k: v for k, v in tied.items() if v in self.entries}
        self.stored_as = tied | {k: k for k in self.entries}
        self.specs = {k: self.entries[v].spec for k, v in sorted(self.stored_as.items())}

    def read(self, name: str, span: tuple[int, int] | None = None) -> HostArray:
        """The data of one tensor, or with a `span` that run of it, flattened."""
        self.refuse_unreadable([name] if isinstance(name, str) else [])
        if not isinstance(name, str) or name not in self.specs:
            raise ArgumentError(
                f"{self.path!r} has no tensor {name!r}. {suggest(name, self.specs):.1000}"
            )
        self._check_open(name)
        try:
            entry = self.entries[self.stored_as[name]]
            if span is None:
                return entry.read()
            return entry.read_span(*span) if entry.read_span else entry.read().ravel()[slice(*span)]
        finally:
            # If another thread closed it meanwhile, the descriptor may have been another file's.
            self._check_open(name)

    def _check_open(self, name: str) -> None:
        if not self.close.alive:
            raise ArgumentError(f"cannot read {name!r}: the reader of {self.path!r} is closed")

    def refuse_unreadable(self, names: Iterable[str]) -> None:
        """Raise if any of these is stored in a dtype that tensors do not have."""
        for name in names:
            if name in self.unreadable:
                with blaming(self.path):
                    raise UnsupportedError(
                        f"{self.unreadable[name].rstrip('.')}. To load the others, use "
                        "strict=False, and leave it out of `like`."
                    )


class CheckpointReader:
    """An open checkpoint, of any kind that `ab.load` takes. Only its headers have been read.

    A sharded checkpoint shows as one. Use it in a `with` block, or call `close`.
    """

    def __init__(self, path: Path, *, storage_options: Options = None) -> None:
        self._source = OpenCheckpoint(path, storage_options)

    @property
    def specs(self) -> Mapping[str, TensorSpec]:
        """The shape and dtype of each tensor, by name, in the order of the names."""
        return MappingProxyType(self._source.specs)

    @property
    def metadata(self) -> Mapping[str, str]:
        """The strings that were saved with the tensors."""
        return MappingProxyType(self._source.metadata)

    def read(self, name: str, device: Device = None) -> Tensor:
        """One tensor, on `device` or else where new tensors go. No other is read."""
        target = as_device(device)
        return asarray(self._source.read(name), device=target)

    def close(self) -> None:
        """Close the files. The tensors that were read stay valid."""
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<CheckpointReader of {self._source.path!r}, with {len(self.specs):,} tensors>"
