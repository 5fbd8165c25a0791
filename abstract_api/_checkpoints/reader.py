"""`CheckpointReader`: a checkpoint's names, shapes and dtypes, and single tensors from it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Self

from abstract_api._array.conversion import asarray
from abstract_api._array.tensor import Device, Tensor
from abstract_api._checkpoints.formats import extras
from abstract_api._checkpoints.formats.entries import Entry
from abstract_api._checkpoints.opening import blaming, open_checkpoint
from abstract_api._checkpoints.storage.paths import Options, Path, path_text, storage_of
from abstract_api._core.host import HostArray
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import as_device
from abstract_api._support.printable import without_secrets
from abstract_api._support.suggest import suggest
from abstract_api.errors import ArgumentError, UnsupportedError


class CheckpointReader:
    """An open checkpoint, of any kind that `ab.load` takes. Only its headers have been read.

    A sharded checkpoint shows as one. Use it in a `with` block, or call `close`.
    """

    def __init__(self, path: Path, *, storage_options: Options = None) -> None:
        text = path_text(path)
        self._path = without_secrets(text)
        with contextlib.ExitStack() as files:
            found = open_checkpoint(*storage_of(text, storage_options), files)
            with blaming(self._path):
                self._tied, self._strings = extras.extras_from(found.metadata.pop(extras.KEY, "{}"))
            self._close = weakref.finalize(self, files.pop_all().close)
        self._metadata, self._widened = found.metadata, found.widened
        self._unreadable = found.unreadable
        self._offer(found.entries)

    def _offer(self, entries: dict[str, Entry]) -> None:
        self._entries = entries
        # A shard that is opened alone lists the ties of the other shards too.
        tied = {k: v for k, v in self._tied.items() if v in entries}
        self._stored_as = tied | {k: k for k in entries}
        self._specs = {k: entries[v].spec for k, v in sorted(self._stored_as.items())}

    def _widen(self) -> None:
        """From now on, show float8 as float32."""
        self._unreadable = {k: v for k, v in self._unreadable.items() if k not in self._widened}
        self._offer(self._entries | self._widened)

    @property
    def specs(self) -> Mapping[str, TensorSpec]:
        """The shape and dtype of each tensor, by name, in the order of the names."""
        return MappingProxyType(self._specs)

    @property
    def metadata(self) -> Mapping[str, str]:
        """The strings that were saved with the tensors."""
        return MappingProxyType(self._metadata)

    def read(self, name: str, device: Device = None) -> Tensor:
        """One tensor, on `device` or else where new tensors go. No other is read."""
        target = as_device(device)
        return asarray(self._array(name), device=target)

    def _array(self, name: str) -> HostArray:
        self._refuse_unreadable([name] if isinstance(name, str) else [])
        if not isinstance(name, str) or name not in self._specs:
            raise ArgumentError(
                f"{self._path!r} has no tensor {name!r}. {suggest(name, self._specs):.1000}"
            )
        self._check_open(name)
        try:
            return self._entries[self._stored_as[name]].read()
        finally:
            # If another thread closed it meanwhile, the descriptor may have been another file's.
            self._check_open(name)

    def _check_open(self, name: str) -> None:
        if not self._close.alive:
            raise ArgumentError(f"cannot read {name!r}: the reader of {self._path!r} is closed")

    def _refuse_unreadable(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._unreadable:
                with blaming(self._path):
                    raise UnsupportedError(
                        f"{self._unreadable[name].rstrip('.')}. To load the others, use "
                        "strict=False, and leave it out of `like`."
                    )

    def close(self) -> None:
        """Close the files. The tensors that were read stay valid."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<CheckpointReader of {self._path!r}, with {len(self._specs):,} tensors>"
