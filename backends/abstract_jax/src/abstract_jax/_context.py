"""The JAX contexts, one for each device."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np

from abstract_api.backend import (
    EagerContext,
    Executor,
    HostArray,
    ImmediateTensorHandle,
    Kernel,
    PartialExecutor,
    Program,
    Signature,
    TensorSpec,
    dtypes,
)
from abstract_api.errors import BackendError, DTypeError, TracingError
from abstract_jax import _complex, _control_flow, _indexing, _linalg, _neural  # noqa: F401 - they add kernels
from abstract_jax._computation import Computation, OpComputations
from abstract_jax._kernels import KERNELS
from abstract_jax._narrowing import NARROW, narrowing


class JaxTensorHandle(ImmediateTensorHandle):
    """A handle that holds a `jax.Array`."""

    __slots__ = ()


class JaxContext(EagerContext):
    """Runs ops with XLA, on one device."""

    handle_type = JaxTensorHandle
    flushes_subnormals = True
    folds_constants = False

    def __init__(self, name: str, device: Any) -> None:
        super().__init__(f"jax:{name}", KERNELS)
        self.jax_device = device
        self._ops = OpComputations(device)
        if device.platform != "cpu":
            kind, number = self.from_numpy(np.zeros(1)).__dlpack_device__()
            self.dlpack_device = int(kind), number

    def from_numpy(self, array: HostArray) -> Any:
        # JAX may read the array later, or go on sharing it, and takes it for immutable.
        own = np.array(array, dtypes.as_dtype(array.dtype).numpy, order="C")
        with jax.enable_x64(True), jax.core.eval_context():
            return jax.device_put(own, self.jax_device)

    def to_numpy(self, native: Any) -> HostArray:
        return np.asarray(native)

    def to_native(self, native: Any) -> Any:
        return _alias(native)

    def to_dlpack(self, native: Any, *, copy: bool | None, **options: Any) -> Any:
        if self.jax_device.platform == "cpu":  # NumPy can mark the export as read-only.
            return super().to_dlpack(native, copy=copy, **options)
        return native.__dlpack__(copy=copy, **options)

    def synchronize(self) -> None:
        # JAX can wait for arrays, but not for a device.
        jax.block_until_ready(jax.live_arrays(self.jax_device.platform))

    def kernel(self, signature: Signature) -> Kernel | None:
        # A user's JAX function runs as it is, since compiling it for one call would not pay.
        is_users = signature.op.name == "native_callback"
        if signature.op.driver and (signature.has_collectives or is_users):
            return signature.op.driver(signature, self)
        is_narrowing = signature.op.name == NARROW
        kernel = narrowing(signature) if is_narrowing else super().kernel(signature)
        if kernel is None:
            return None
        return self._ops.get(signature, kernel, self.is_overridden(signature))

    def executor(self, name: str | None) -> Executor | None:
        if name is not None:
            return super().executor(name)
        return PartialExecutor(self._hand_over, lambda step: step.signature.has_collectives)

    def _hand_over(self, program: Program) -> Kernel:
        return Computation(program.name, program.run, program.inputs, self.jax_device).call


def _alias(array: Any) -> Any:
    """Another array on the same memory. Deleting or donating either leaves the other whole."""
    with jax.enable_x64(True), jax.core.eval_context(), jax.transfer_guard("allow"):
        return jax.dlpack.from_dlpack(array)


@functools.cache
def devices() -> dict[str, Any]:
    """This process's devices by name, the default one first."""
    found = {}
    for platform in dict.fromkeys([jax.default_backend(), "cpu"]):
        for i, device in enumerate(jax.local_devices(backend=platform)):
            found["cpu" if (platform, i) == ("cpu", 0) else f"{platform}:{i}"] = device
    return found


_contexts: dict[str, JaxContext] = {}


def context_for(name: str | None) -> JaxContext:
    """The context for a name such as "cpu", "gpu" or "gpu:1". None is JAX's first device."""
    known = devices()
    spellings = known if name is None else [name, f"{name}:0", name.removesuffix(":0")]
    for found in spellings:
        if found in known:
            return _contexts.get(found) or _contexts.setdefault(
                found, JaxContext(found, known[found])
            )
    raise BackendError(f"jax has no device {name!r}. It has {', '.join(map(repr, known))}.")


def adopt(array: Any) -> ImmediateTensorHandle:
    """A handle that shares a user's JAX array."""
    if isinstance(array, jax.core.Tracer):
        raise TracingError(
            "this array is being traced by JAX, whose transforms cannot see through our ops. "
            "Wrap the function in ab.interop.native and pass the array as an argument, or use "
            "ab.jit, ab.grad or ab.vmap."
        )
    if not isinstance(array.dtype, np.dtype):
        raise DTypeError(f"cannot make a tensor from a JAX array of {array.dtype}")
    spec = TensorSpec(array.shape, dtypes.as_dtype(array.dtype))
    return context_of(array).wrap(_alias(array), spec)


def context_of(array: Any) -> JaxContext:
    """The context for the device that a user's JAX array is on."""
    if array.is_deleted():
        raise BackendError("this JAX array has been deleted, or donated to a call of jax.jit")
    for name, device in devices().items():
        if array.devices() == {device}:
            return context_for(name)
    raise BackendError(
        "this JAX array is spread over several devices. Put it on one with jax.device_put."
    )
