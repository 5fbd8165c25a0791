"""The kernels and executors that a plugin adds to someone else's backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from abstract_api._core.op_record import Signature
from abstract_api.errors import BackendError, Error

SKIP_VARIABLE = "ABSTRACT_API_SKIP_PLUGINS"


@dataclass(frozen=True)
class ExtraKernels:
    """Kernels for someone else's backend. They come before its own, and may decline."""

    device: str
    """A backend, as in "torch", or some of its devices, as in "torch:cuda" or "torch:cuda:1"."""
    table: Callable[[], Any]
    """Gives the `KernelTable`. It is called when such a device is first used, so it may import."""
    _: KW_ONLY
    priority: int = 0
    """Of two plugins that take the same use of an op, the higher serves. A tie is an error."""


@dataclass(frozen=True)
class ExtraExecutor:
    """An executor for someone else's backend, which `jit(f, executor=name)` then finds."""

    device: str
    """A backend, as in "numpy"; some of its devices, as in "torch:cpu"; or "host", which is every
    context whose `buffers` have `host_memory`.
    """
    name: str
    create: Callable[[Any], Callable[..., Any]]
    """Gives the `Executor` for a context. It is called once, at the first use, so it may import."""
    _: KW_ONLY
    choose: Callable[[Any, Any], Sequence[Sequence[Any]]] | None = None
    """Given a context and a region of the IR, what it is to compile where no executor is named.

    That is a list of runs of consecutive steps, each of which it then gets as a program:
    `[region.steps]` for all, and `[]` for nothing.
    """


class AddedKernels:
    """The kernels that all plugins add to one context. Each offer has its plugin's name."""

    def __init__(self, offers: Sequence[tuple[str, ExtraKernels]]) -> None:
        self._tables = []
        for plugin, kernels in offers:
            try:
                find = kernels.table().find
            except Exception as error:
                raise plugin_fault(plugin, "cannot load its kernels", error) from error
            self._tables.append((kernels.priority, plugin, find))

    def find(self, signature: Signature, context: Any) -> Callable[..., Any] | None:
        """The kernel for this use of an op, or None if every plugin declines."""
        found: dict[tuple[int, str], Callable[..., Any]] = {}
        for priority, plugin, find in self._tables:
            try:
                kernel = find(signature, context)
            except Error:
                raise
            except Exception as error:
                raise plugin_fault(plugin, f"failed on {signature.op.name}", error) from error
            if kernel is not None:
                found[priority, plugin] = kernel
        if not found:
            return None
        best = max(found)
        rivals = sorted(plugin for priority, plugin in found if priority == best[0])
        if len(rivals) > 1:
            raise BackendError(
                f"{signature.op.name} on {signature.dtype}: the plugins {' and '.join(rivals)} "
                f"each have a kernel for {context.name}, with priority {best[0]}. Name the one "
                f"to do without in ${SKIP_VARIABLE}."
            )
        return found[best]


def plugin_fault(plugin: str, what: str, error: Exception) -> BackendError:
    """The error for a plugin whose code raised."""
    return BackendError(
        f"the plugin {plugin} {what} ({type(error).__name__}: {error}). To do without it, name it "
        f"in ${SKIP_VARIABLE}."
    )
