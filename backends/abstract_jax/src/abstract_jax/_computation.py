"""Compiling a function of JAX arrays to one XLA executable that has the library's meaning."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax

from abstract_api.backend import Kernel, Signature, TensorSpec, compiling, new_lock
from abstract_jax._faults import Faults, current
from abstract_jax._kernels import with_zeros_hidden

_OPTIONS: dict[str, Any] = {
    # The algebraic simplifier takes x / 3 for x * (1 / 3), x + 0 for x and log(exp(x)) for x.
    "xla_disable_hlo_passes": "algsimp",
    # A cast to 16 bits and back would otherwise not round.
    "xla_allow_excess_precision": False,
    "xla_cpu_enable_fast_math": False,
    "xla_cpu_enable_fast_min_max": False,
}
# YNNPACK is kept to products: its maximum and minimum drop NaN, in a fused loop too.
_PRODUCTS_ONLY = {
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    )
}
# XLA's older code generator takes half the time, and its code is a tenth slower.
_QUICKER_COMPILING = {"xla_cpu_use_fusion_emitters": False}
# Each executable takes several memory mappings, of which Linux allows a process 65,530.
_MAX_OP_EXECUTABLES = 2048


@contextlib.contextmanager
def our_settings() -> Iterator[None]:
    """What kernels are traced under. Each setting holds for this thread alone."""
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("highest"),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


@functools.cache
def _options(one_op: bool) -> dict[str, Any]:
    options = dict(_OPTIONS)
    for extra in (_PRODUCTS_ONLY, _QUICKER_COMPILING) if one_op else (_PRODUCTS_ONLY,):
        # XLA refuses an option that it has retired.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: ()).lower().compile(extra)
            options |= extra
    return options


class Computation:
    """A traceable function for exact specs, which is compiled when it is first called.

    Called while another is being traced, it becomes a part of that one.
    """

    def __init__(
        self,
        name: str,
        function: Kernel,
        inputs: Sequence[TensorSpec],
        device: Any,
        *,
        one_op: bool = False,
    ) -> None:
        self._name = name
        self._one_op = one_op
        self._function = function
        self._inputs = inputs
        self._device = device
        self._compiled: tuple[Kernel, Faults] | None = None

    def call(self, *arrays: Any) -> Any:
        if current.get(None) is not None:
            return self._function(*arrays)
        executable, faults = self._compiled or self._compile()
        faults.check_inputs(arrays)
        if jax.debug_nans.value or jax.debug_infs.value or jax.config.jax_disable_jit:
            with our_settings():
                results, status = executable(*arrays)
        else:
            results, status = executable(*arrays)
        if status is not None:
            faults.check_status(status)
        return results

    def _compile(self) -> tuple[Kernel, Faults]:
        faults = Faults()

        def run(*arrays: Any) -> Any:
            with faults.collecting(arrays):
                return self._function(*arrays), faults.final_status()

        here = jax.sharding.make_single_device_sharding(self._device)
        with compiling(self._name), our_settings():
            inputs = [
                jax.ShapeDtypeStruct(spec.shape, spec.dtype.numpy, sharding=here)
                for spec in self._inputs
            ]
            lowered = jax.jit(run, out_shardings=here).lower(*inputs)
            self._compiled = compiled = lowered.compile(_options(self._one_op)), faults
        return compiled


class OpComputations:
    """The computations of single ops on one device. Only the newest keep their executables."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._lock = new_lock()
        self._compiled: OrderedDict[Hashable, Computation] = OrderedDict()

    def get(self, signature: Signature, kernel: Kernel, is_overridden: bool) -> Kernel:
        """`kernel`, as a function that can be both called and traced."""
        if signature.attrs.key is None:
            return Computation(signature.op.name, kernel, signature.inputs, self._device).call
        key = signature.op, signature.attrs.key, signature.inputs, is_overridden

        def call(*arrays: Any) -> Any:
            if current.get(None) is not None:
                return kernel(*map(with_zeros_hidden, arrays))
            computation = self._compiled.get(key) or self._add(key, signature, kernel)
            return computation.call(*arrays)

        return call

    def _add(self, key: Hashable, signature: Signature, kernel: Kernel) -> Computation:
        with self._lock:
            if len(self._compiled) >= _MAX_OP_EXECUTABLES:
                self._compiled.popitem(last=False)
            name = signature.op.name
            computation = Computation(name, kernel, signature.inputs, self._device, one_op=True)
            self._compiled[key] = computation
        return computation
