"""The JAX backend. Importing this module does not import JAX."""

import sys

from abstract_api.backend import AbstractContext, AbstractTensorHandle, Backend, Framework, hookimpl

ABSTRACT_API_VERSION = 1


@hookimpl
def abstract_api_backends() -> list[Backend]:
    return [Backend("jax", _create, adopt=_adopt, devices=_devices, framework=_framework_of)]


def _create(device: str | None) -> AbstractContext:
    from abstract_jax._context import context_for

    return context_for(device)


def _devices() -> list[str]:
    from abstract_jax._context import devices

    return list(devices())


def _adopt(array: object) -> AbstractTensorHandle | None:
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(array, jax.Array):
        return None
    from abstract_jax._context import adopt

    return adopt(array)


def _framework_of(array: object) -> Framework | None:
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(array, jax.Array):
        return None
    from abstract_jax._framework import framework_of

    return framework_of(array)
