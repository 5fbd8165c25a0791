"""What a plugin can provide: the hooks, and the `Backend` record."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import pluggy

from abstract_api._core.interfaces import AbstractContext, AbstractFunction, AbstractTensorHandle
from abstract_api._core.op_record import OpRecord
from abstract_api._plugins.additions import ExtraExecutor, ExtraKernels

GROUP = "abstract_api"
"""The entry-point group of plugins."""
API_VERSION = 1
"""What a plugin's module must give as `ABSTRACT_API_VERSION`."""

FilePath = str | os.PathLike[str]

hookimpl = pluggy.HookimplMarker(GROUP)
_hookspec = pluggy.HookspecMarker(GROUP)


@dataclass(frozen=True)
class Backend:
    """What a plugin offers: a name, and a way to get its contexts."""

    name: str
    create: Callable[[str | None], AbstractContext]
    """Gets what follows the first colon in `ab.context("name:device")`, or None. It imports the
    framework, and an eager backend returns the same context for the same device every time."""
    _: KW_ONLY
    adopt: Callable[[object], AbstractTensorHandle | None] | None = None
    """Wraps one of the framework's own arrays, and gives None for anything else."""
    devices: Callable[[], Iterable[str]] | None = None
    """Lists what `create` accepts on this machine, if there is more than the default."""
    framework: Callable[[object], Any] | None = None
    """Gives a `Framework` for one of the framework's own arrays, even a traced one, and None for
    anything else. With it, `ab.interop.native` works inside the framework's transforms."""


class _Hooks:
    @_hookspec
    def abstract_api_backends(self) -> Iterable[Backend]:  # type: ignore[empty-body]
        """The backends that this plugin provides."""

    @_hookspec
    def abstract_api_ops(self) -> Iterable[OpRecord]:  # type: ignore[empty-body]
        """The ops that this plugin defines. Each name starts with that of its entry point."""

    @_hookspec
    def abstract_api_kernels(self) -> Iterable[ExtraKernels]:  # type: ignore[empty-body]
        """The kernels that this plugin adds to other backends."""

    @_hookspec
    def abstract_api_executors(self) -> Iterable[ExtraExecutor]:  # type: ignore[empty-body]
        """The executors that this plugin adds to other backends."""

    @_hookspec(firstresult=True)
    def abstract_api_tracer(self, device: AbstractContext) -> AbstractContext:  # type: ignore[empty-body]
        """A fresh tracing context, whose handles report `device` as theirs."""

    @_hookspec(firstresult=True)
    def abstract_api_load_function(self, path: FilePath) -> tuple[AbstractFunction, int]:  # type: ignore[empty-body]
        """The function in a graph file, and the version of the file's format."""

    @_hookspec(firstresult=True)
    def abstract_api_function_from_bytes(self, data: bytes) -> AbstractFunction:  # type: ignore[empty-body]
        """The function in the contents of a graph file."""

    @_hookspec(firstresult=True)
    def abstract_api_torch_bridge(self) -> Any:
        """What `ab.interop` needs torch for: `to_torch`, `from_torch` and `wrap_model`."""

    @_hookspec(firstresult=True)
    def abstract_api_process_groups(self) -> Any:
        """What `ab.distributed` needs torch for: `start`, `stop`, `world` and `transport`."""


def new_manager() -> pluggy.PluginManager:
    """A manager that knows the hooks, and has no plugin yet."""
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(_Hooks)
    return manager
