"""The graph backend: recording functions as graphs, and showing, saving and exporting them."""

import os

from abstract_api.backend import AbstractContext, AbstractFunction, Backend, hookimpl
from abstract_api.errors import BackendError

ABSTRACT_API_VERSION = 1


@hookimpl
def abstract_api_backends() -> list[Backend]:
    return [Backend("graph", _create)]


# Asked before any other plugin's tracer, so that installing a plugin cannot change jit.
@hookimpl(tryfirst=True)
def abstract_api_tracer(device: AbstractContext) -> AbstractContext:
    from abstract_graph._context import GraphContext

    return GraphContext(device)


@hookimpl(tryfirst=True)
def abstract_api_load_function(path: str | os.PathLike[str]) -> tuple[AbstractFunction, int]:
    from abstract_graph._context import GraphFunction
    from abstract_graph._files.saving import load

    return load(path, GraphFunction)


@hookimpl(tryfirst=True)
def abstract_api_function_from_bytes(data: bytes) -> AbstractFunction:
    from abstract_graph._context import GraphFunction
    from abstract_graph._files.saving import from_bytes

    return from_bytes(data, GraphFunction)


def _create(device: str | None) -> AbstractContext:
    from abstract_graph._context import GraphContext

    if device is not None:
        raise BackendError(f'a graph has no devices: use "graph", not "graph:{device}"')
    return GraphContext()
