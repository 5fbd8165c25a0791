"""The eager NumPy backend."""

import functools

from abstract_api.backend import AbstractContext, Backend, hookimpl
from abstract_api.errors import BackendError

ABSTRACT_API_VERSION = 1


@hookimpl
def abstract_api_backends() -> list[Backend]:
    return [Backend("numpy", _create)]


@functools.lru_cache(maxsize=2)
def _create(device: str | None) -> AbstractContext:
    from abstract_numpy._context import CONTEXT

    if device not in (None, "cpu"):
        raise BackendError(f'numpy runs on the CPU, and has no device {device!r}: use "numpy"')
    return CONTEXT
