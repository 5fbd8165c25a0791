"""The kernel by which `ab.interop.native` hands integers to a JAX that has no 64 bits."""

from __future__ import annotations

from typing import Any, NoReturn

import jax.numpy as jnp

from abstract_api.backend import Kernel, Signature
from abstract_api.errors import RangeError
from abstract_jax._faults import current

NARROW = "native_narrow"


def narrowing(signature: Signature) -> Kernel:
    """A cast, for which an integer that does not fit is a fault."""
    dtype = signature.outputs[0].dtype

    def refuse(_: int) -> NoReturn:
        raise RangeError(
            f"an integer is out of range for {dtype}, which JAX has in place of 64 bits. Turn on "
            "jax_enable_x64, or cast it in the native function if it is meant to wrap."
        )

    def kernel(x: Any) -> Any:
        result = jnp.asarray(x).astype(dtype.numpy)
        current.get().report(jnp.any(result != x), refuse)
        return result

    return kernel
