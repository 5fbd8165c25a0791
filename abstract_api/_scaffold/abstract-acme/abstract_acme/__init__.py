"""The acme backend. The entry point in pyproject.toml names this module."""

from abstract_api.backend import AbstractContext, Backend, hookimpl
from abstract_api.errors import BackendError

ABSTRACT_API_VERSION = 1


@hookimpl
def abstract_api_backends() -> list[Backend]:
    return [Backend("acme", _create)]


def _create(device: str | None) -> AbstractContext:
    # Plugins load even if they are never used, so the framework is imported only here.
    from ._context import CONTEXT

    if device not in (None, "cpu"):
        raise BackendError(f"acme has no device {device!r}, only 'cpu'")
    return CONTEXT
