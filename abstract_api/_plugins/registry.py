"""Finding backends, ops and kernels: pluggy plugins in the entry-point group `abstract_api`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from abstract_api._core.interfaces import AbstractContext, AbstractFunction, AbstractTensorHandle
from abstract_api._core.op_record import OPS, OpRecord, defer_plugins
from abstract_api._plugins.additions import SKIP_VARIABLE, AddedKernels, ExtraExecutor, ExtraKernels
from abstract_api._plugins.hooks import API_VERSION, GROUP, Backend, FilePath, new_manager
from abstract_api._support.locks import finish_before_fork, new_lock
from abstract_api._support.public_paths import pickled
from abstract_api._support.suggest import suggest
from abstract_api.errors import BackendError, Error
from abstract_api.rtti import isa

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_OWN_DISTRIBUTION = "abstract-tensor-api"


@pickled
@dataclass(frozen=True)
class BackendInfo:
    """A backend, and if it cannot be used, why."""

    name: str
    available: bool
    reason: str | None
    provider: str
    """The distribution that it comes from."""


class _NameTaken(BackendError):
    def __init__(self, name: str, owner: str) -> None:
        super().__init__(f"the name {name!r} is taken by {owner}")
        self.name = name


class _HalfImported(Exception):
    """The user is importing this plugin, which has just run an op. A later search will load it."""


class _Plugins:
    def __init__(self) -> None:
        self.manager = new_manager()
        self.backends: dict[str, tuple[Backend, str]] = {}
        self.kernels: list[tuple[str, ExtraKernels]] = []
        self.executors: list[tuple[str, ExtraExecutor]] = []
        self.loaded: set[str] = set()
        self.refused: list[BackendInfo] = []
        self._lock = new_lock()
        finish_before_fork(self._lock)  # A module that is half imported stays so in the child.
        self._searching = False
        self._tried: set[tuple[str, str]] = set()
        self.is_complete = False
        """Whether every installed plugin has been loaded or refused."""

    def search(self) -> None:
        """Load the plugins that have not been tried."""
        with self._lock:
            # A plugin that asks for a context while it is imported sees those loaded before it.
            if self.is_complete or self._searching:
                return
            self._searching = True
            try:
                entries = self._entry_points()
                # Ours come first, so that no other plugin can take their names.
                for key in sorted(entries, key=lambda key: (key[0] != _OWN_DISTRIBUTION, key)):
                    if key not in self._tried:
                        with contextlib.suppress(_HalfImported):
                            self._load(entries[key], key[0])
                            self._tried.add(key)
                self.is_complete = self._tried.issuperset(entries)
            finally:
                self._searching = False

    def _entry_points(self) -> dict[tuple[str, str], EntryPoint]:
        """Our group's, by distribution and name. One malformed list must not hide the others."""
        from importlib.metadata import distributions  # It takes 30 ms to import.

        found: dict[tuple[str, str], EntryPoint] = {}
        for distribution in distributions():
            try:
                for entry in distribution.entry_points.select(group=GROUP):
                    found.setdefault((distribution.name, entry.name), entry)
            except (TypeError, ValueError):
                name = distribution.name
                info = BackendInfo(name, False, "its entry_points.txt is malformed", name)
                self.refused += [info] * (info not in self.refused)
        return found

    def _load(self, entry: EntryPoint, provider: str) -> None:
        # Entry points load one at a time: pluggy's own loader stops at the first broken one.
        try:
            offered = self._register(entry, provider)
        except _HalfImported:
            raise
        except (Exception, SystemExit) as error:
            name = error.name if isinstance(error, _NameTaken) else entry.name
            self.refused.append(BackendInfo(name, False, _reason(error), provider))
            return
        for backend in offered:
            self.backends[backend.name] = backend, provider

    def _register(self, entry: EntryPoint, provider: str) -> list[Backend]:
        if entry.name in os.environ.get(SKIP_VARIABLE, "").replace(",", " ").split():
            raise BackendError(f"it is named in ${SKIP_VARIABLE}")
        plugin = entry.load()
        if getattr(getattr(plugin, "__spec__", None), "_initializing", False):
            raise _HalfImported
        version = getattr(plugin, "ABSTRACT_API_VERSION", None)
        if version != API_VERSION:
            raise BackendError(
                f"wrong API version: its ABSTRACT_API_VERSION is {version!r}, not {API_VERSION}"
            )
        # A manager of its own tries the plugin out, so that a failure leaves nothing behind.
        trial = new_manager()
        trial.register(plugin)
        trial.check_pending()
        offered = [backend for group in trial.hook.abstract_api_backends() for backend in group]
        for backend in offered:
            if not isinstance(backend, Backend) or not backend.name or ":" in backend.name:
                raise BackendError(f"expected a Backend with a name and no colon, got {backend!r}")
            if backend.name in self.backends:
                raise _NameTaken(backend.name, self.backends[backend.name][1])
        ops = [op for group in trial.hook.abstract_api_ops() for op in group]
        for op in ops:
            if not isinstance(op, OpRecord) or op.plugin != entry.name:
                raise BackendError(f"expected an op named {entry.name}.NAME, got {op!r}")
        kernels = _all_of(ExtraKernels, trial.hook.abstract_api_kernels())
        executors = _all_of(ExtraExecutor, trial.hook.abstract_api_executors())
        if not trial.get_hookcallers(plugin):
            raise BackendError("it provides nothing: mark its hooks with @hookimpl")
        self.manager.register(plugin, f"{provider}:{entry.name}")
        self.kernels += [(entry.name, extra) for extra in kernels]
        self.executors += [(entry.name, extra) for extra in executors]
        self.loaded.add(entry.name)
        return offered


def _all_of(kind: type, groups: Iterable[Iterable[Any]]) -> list[Any]:
    """What a plugin's hook gave, checked to be of this class."""
    offered = [item for group in groups for item in group]
    for item in offered:
        if not isinstance(item, kind):
            raise BackendError(f"expected {kind.__name__}, got {item!r}")
    return offered


def _reason(error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


_found = _Plugins()


def _plugins() -> _Plugins:
    if not _found.is_complete:
        _found.search()
    return _found


def _state_of(plugin: str) -> str:
    """Load the plugins, and say why an op of this one may be missing."""
    plugins = _plugins()
    for info in plugins.refused:
        if info.name == plugin:
            return f"which is not available: {info.reason}"
    if plugin in plugins.loaded:
        return "whose installed version has no such op"
    return "which is not installed"


defer_plugins(_state_of)


def kernels_for(context: str) -> AddedKernels | None:
    """What plugins add to the context of this name. None while they are still being loaded."""
    if not _plugins().is_complete:
        return None
    return AddedKernels([offer for offer in _found.kernels if _is_for(offer[1].device, context)])


def executors_for(context: str, in_host_memory: bool) -> list[tuple[str, ExtraExecutor]]:
    """The executors that plugins add to the context of this name, each with its plugin's name."""
    return [
        (plugin, extra)
        for plugin, extra in _plugins().executors
        if (in_host_memory if extra.device == "host" else _is_for(extra.device, context))
    ]


def _is_for(device: str, name: str) -> bool:
    """Whether `device`, which is a backend or some of its devices, includes the context `name`."""
    if device.partition(":")[0] == name:  # As "numpy:cpu" is another name of "numpy".
        with contextlib.suppress(Error):
            return context(device).name == name
    return f"{name}:".startswith(f"{device}:")


def additions() -> list[tuple[str, str]]:
    """What plugins add besides backends: for each, its name and the rest of a sentence."""
    plugins, installed = _plugins(), {*backend_names(), "host"}
    found = [(op.plugin, f"the op {op.name}") for op in OPS.values() if op.plugin]
    extras = [(plugin, "kernels", extra.device) for plugin, extra in plugins.kernels]
    extras += [(plugin, f"the executor {x.name}", x.device) for plugin, x in plugins.executors]
    for plugin, what, device in extras:
        absent = "" if device.partition(":")[0] in installed else ", which is not installed"
        found.append((plugin, f"{what} to {device}{absent}"))
    return sorted(found)


def _create(backend: Backend, device: str | None) -> AbstractContext:
    try:
        created = backend.create(device)
    except Error:
        raise
    except (Exception, SystemExit) as error:
        raise BackendError(f"the {backend.name} backend cannot start: {_reason(error)}") from error
    if not isa(created, AbstractContext):
        raise BackendError(f"the {backend.name} backend made {created!r}, which is not a context")
    return created


def context(name: str | AbstractContext) -> AbstractContext:
    """The context for a backend, such as "numpy", "torch", "torch:cuda:0" or "graph".

    An eager context is shared by all who name it. "graph" gives a fresh tracing context each time.
    """
    if not isinstance(name, str):
        if isa(name, AbstractContext):
            return name
        raise BackendError(f'a device is a context or a name such as "torch:cpu", not {name!r}')
    backend, colon, device = name.partition(":")
    plugins = _plugins()
    if backend in plugins.backends:
        return _create(plugins.backends[backend][0], device if colon else None)
    for info in plugins.refused:
        if info.name == backend:
            raise BackendError(f"the {backend} backend is not available: {info.reason}")
    raise BackendError(
        f"there is no backend named {backend!r}. {suggest(backend, plugins.backends)}"
    )


def backends() -> list[BackendInfo]:
    """Every installed backend, by name. This starts each one, to find out whether it works."""
    plugins = _plugins()
    infos = []
    for name, (backend, provider) in plugins.backends.items():
        try:
            _create(backend, None)
            infos.append(BackendInfo(name, True, None, provider))
        except Error as error:
            infos.append(BackendInfo(name, False, str(error), provider))
    return sorted(infos + plugins.refused, key=lambda info: info.name)


def backend_names() -> set[str]:
    """The names of the installed backends, working or not. This starts none of them."""
    plugins = _plugins()
    return {*plugins.backends, *(info.name for info in plugins.refused)}


def all_contexts() -> list[AbstractContext]:
    """A context for each device of each backend that works."""
    found = []
    for backend, _ in _plugins().backends.values():
        with contextlib.suppress(Error):
            default = _create(backend, None)
            found += (
                [_create(backend, name) for name in backend.devices()]
                if backend.devices
                else [default]
            )
    return found


def adopt(array: object) -> AbstractTensorHandle | None:
    """A handle for one of a backend's own arrays, or None if no backend knows its type."""
    for backend, _ in _plugins().backends.values():
        try:
            handle = backend.adopt(array) if backend.adopt else None
        except Error:
            raise
        except Exception:  # One backend's fault must not keep arrays from the others.
            continue
        if handle is not None:
            return handle
    return None


def framework(array: object) -> Any:
    """The `Framework` of a backend that has one and whose array this is, or else None."""
    for backend, _ in _plugins().backends.values():
        if backend.framework and (found := backend.framework(array)) is not None:
            return found
    return None


def _ask(hook: str, backend: str, **arguments: Any) -> Any:
    """The answer of the first plugin that implements `hook`, as our `backend` does."""
    answer = getattr(_plugins().manager.hook, f"abstract_api_{hook}")(**arguments)
    if answer is None:
        raise BackendError(f"the {backend} backend is not loaded; `abstract-api backends` says why")
    return answer


def new_tracer(device: AbstractContext) -> Any:
    """A fresh tracing context that stands in for `device`."""
    return _ask("tracer", "graph", device=device)


def read_function(path: FilePath) -> tuple[AbstractFunction, int]:
    """The function in a graph file, and the version of the file's format."""
    return _ask("load_function", "graph", path=path)  # type: ignore[no-any-return]


def function_from_bytes(data: bytes, /) -> AbstractFunction:
    """The function that `fn.to_bytes()` gave. It is checked as `ab.load_function` checks a file."""
    return _ask("function_from_bytes", "graph", data=data)  # type: ignore[no-any-return]


def torch_bridge() -> Any:
    """The half of `ab.interop` that imports torch."""
    return _ask("torch_bridge", "torch")


def process_groups() -> Any:
    """The half of `ab.distributed` that imports torch, or None if no plugin has one."""
    return _plugins().manager.hook.abstract_api_process_groups()
