"""The MLX backend. Importing this module does not import MLX."""

import sys

from abstract_api.backend import AbstractContext, AbstractTensorHandle, Backend, Framework, hookimpl
from abstract_api.errors import BackendError

ABSTRACT_API_VERSION = 1


@hookimpl
def abstract_api_backends() -> list[Backend]:
    return [Backend("mlx", _create, adopt=_adopt, devices=lambda: ["cpu"], framework=_framework_of)]


def _create(device: str | None) -> AbstractContext:
    if device not in (None, "cpu"):
        raise BackendError(f"mlx has no device {device!r}. This backend runs on 'cpu' alone.")
    from abstract_mlx._context import CONTEXT

    return CONTEXT


def _adopt(array: object) -> AbstractTensorHandle | None:
    mx = sys.modules.get("mlx.core")
    if mx is None or not isinstance(array, mx.array):
        return None
    from abstract_mlx._context import CONTEXT

    return CONTEXT.adopt(array)


def _framework_of(array: object) -> Framework | None:
    mx = sys.modules.get("mlx.core")
    if mx is None or not isinstance(array, mx.array):
        return None
    from abstract_mlx._framework import MlxFramework

    return MlxFramework()
